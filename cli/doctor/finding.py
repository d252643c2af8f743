"""What one check has found."""

from typing import NamedTuple

OK, NOTE, WARNING, PROBLEM = "ok", "note", "warning", "problem"


class Finding(NamedTuple):
    state: str
    check: str
    found: str
    remedy: str = ""
