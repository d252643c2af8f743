"""The commands that run the scheduler without a cluster."""
