"""Work that may take long is written as a generator, which yields wherever it may be paused.

The API lets other requests and the core's steps run at those points, so the state may have changed
when the work goes on.
"""

from collections.abc import Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Sliced: TypeAlias = Generator[None, None, T]


def complete(work: Sliced[T]) -> T:
    """Do the work without a pause, and return its result."""
    while True:
        try:
            next(work)
        except StopIteration as end:
            result: T = end.value
            return result
