"""Who goes next, and onto which node. `scheduler.py` puts the parts together."""
