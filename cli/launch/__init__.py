"""The commands that start and stop daemons."""
