"""What all routes share: the caller, the way to the core and the nodes, and limits."""
