"""What a core runs on: its steps, the loop that drives it, and the reactor."""
