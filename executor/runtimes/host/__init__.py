"""Runs tasks as plain processes, with no engine and no isolation."""
