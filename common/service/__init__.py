"""What every daemon has: its folder, its process, its logs and its health."""
