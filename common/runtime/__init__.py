"""What a daemon runs on: the core's loop, the reactor, logs and health."""
