"""The commands that show the cluster."""
