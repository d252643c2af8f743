"""The formats of task lists. Each module turns one of them into a table of our own columns."""
