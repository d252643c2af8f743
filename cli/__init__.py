"""The `stower` command: one module for each group of commands."""
