"""What the drivers for clusters that are not Stower's own have in common."""
