"""The plain values that all roles share."""
