"""Plain values: specs, statuses, commands, events and what queries return."""
