"""The commands that run containers and act on them."""
