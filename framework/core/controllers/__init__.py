"""The parts that join placement to the lifecycle: they ask the first, and tell the second."""
