"""What the fields and formats of Docker's API mean. All roles must read them alike."""
