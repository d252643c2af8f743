"""Measurements beside a plain engine, in one run. docs/performance.md has the latest."""
