"""The framework: decides which containers go on each offer, and serves the Docker API."""
