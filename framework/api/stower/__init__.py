"""Stower's own routes, under /stower/v1."""
