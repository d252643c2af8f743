"""Runs tasks as containers, through the Engine API on a Unix socket."""
