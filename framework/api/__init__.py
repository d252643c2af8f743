"""The Docker Engine API, translated to and from the framework's core."""
