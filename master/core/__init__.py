"""The master's decisions, free of I/O."""
