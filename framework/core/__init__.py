"""The framework's decisions, free of I/O."""
