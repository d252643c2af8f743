"""A blocking client of the framework's API."""
