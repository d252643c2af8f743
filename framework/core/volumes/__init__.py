"""Volumes: where each is and who may use it, and the claims of sticky ones."""
