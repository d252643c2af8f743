"""The executor's decisions, free of I/O."""
