"""HTTP/1.1 with streamed bodies, upgrades and flow control, as Docker uses it."""
