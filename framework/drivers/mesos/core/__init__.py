"""The pure part of the driver for Mesos."""
