"""The driver for Mesos, by its v1 scheduler and operator APIs, in JSON."""
