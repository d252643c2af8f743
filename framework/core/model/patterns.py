"""Users' regular expressions. RE2 has Go's syntax, as Docker does, and cannot be made slow."""

import functools
from collections.abc import Callable

import re2

from stower.common.errors import StowerError

_QUIET = re2.Options()
_QUIET.log_errors = False
_QUIET.max_mem = 1 << 20


@functools.lru_cache(256)
def searcher(pattern: str) -> Callable[[str], object]:
    """Return a function that says whether a text has a match somewhere."""
    try:
        search: Callable[[str], object] = re2.compile(pattern, _QUIET).search
    except re2.error as error:
        cause = error.args[0]
        raise StowerError(
            cause.decode(errors="replace") if isinstance(cause, bytes) else cause
        ) from None
    return search


def from_glob(glob: str) -> str:
    """In a glob, `*` is any text, `?` is any one character, and `|` separates alternatives."""
    special = {"*": ".*", "?": ".", "|": "|"}
    return f"(?s)^(?:{''.join(special.get(char) or re2.escape(char) for char in glob)})$"
