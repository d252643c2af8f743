"""What all commands share: parsing, settings, the connection and output."""
