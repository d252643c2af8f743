"""Errors that the user can fix. Any other exception is a bug in Stower."""

from collections.abc import Iterable


class StowerError(Exception):
    """An error with one line of text that names the cause. It is shown without a traceback."""


class Unsupported(StowerError):
    """The text names a feature that a driver lacks. The API adds the driver's name."""


def unknown(what: str, word: str, known: Iterable[str], listed: bool = False) -> StowerError:
    """Build the error for an unknown word. With `listed`, it always lists the known words."""
    import difflib  # Importing this late lets a command without a mistake start faster.

    choices = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    hints = [f"did you mean {each!r}?" for each in nearest]
    if listed or not nearest:
        hints.insert(0, f"known: {', '.join(choices) or 'none'}")
    return StowerError(f"unknown {what} {word[:80]!r}; {'; '.join(hints)}")


def with_notes(message: str, notes: Iterable[str]) -> str:
    return " ".join([message, *(f"({note})" for note in notes)])
