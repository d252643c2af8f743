"""The logic of the driver for Mesos, free of I/O."""
