"""The pure part: what the framework has been told, and what it has asked for."""
