"""The dashboard: a page in `static/`, and what it asks for. Its routes are internal."""
