"""gRPC under Twisted, and the encoding of its messages."""
