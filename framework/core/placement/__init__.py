"""Who goes next, and onto which node. `planner.py` puts the parts together."""
