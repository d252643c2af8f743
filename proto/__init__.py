"""The gRPC contract, package `stower.v1`, and the stubs generated from it."""
