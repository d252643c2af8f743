"""A whole cluster in one thread: the production cores, loop and order-keeping, with a fake clock,
network, disk and engine. Given a seed, it does the same every time."""
