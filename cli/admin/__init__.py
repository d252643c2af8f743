"""The operator's commands for certificates and stored state."""
