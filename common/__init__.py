"""What master, framework and executor share. Nothing in here is public."""

VERSION = "0.1.0"
