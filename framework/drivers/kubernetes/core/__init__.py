"""The logic of the driver for Kubernetes, free of I/O."""
