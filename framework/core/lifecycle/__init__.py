"""What happens to a container between its start and its removal. This never chooses a node."""
