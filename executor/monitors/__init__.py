"""Watches what containers really use of the node's memory and disk. `rules.py` decides."""
