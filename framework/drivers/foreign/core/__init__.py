"""The logic without I/O: what the framework has been told, and what it has asked for."""
