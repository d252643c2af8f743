"""What we need to know of a format whose files are tables with a header."""

import math
from collections.abc import Callable
from typing import NamedTuple

from stower.simulation.columns import Vocabulary
from stower.simulation.table import Table

NEVER_RAN = "for jobs that never ran"


class Format(NamedTuple):
    matches: Callable[[set[str]], bool]  # This is given the squashed titles of a header.
    words: Vocabulary
    convert: Callable[[Table], None]  # This rewrites the rows, and leaves out what is not a task.


def keep_within_limit(cells: dict[str, str], duration: float, limit: float) -> None:
    """Set a task's time limit. A job that outran its limit still runs as long as it did."""
    cells["time_limit"] = f"{math.ceil(max(limit, duration))}s"
