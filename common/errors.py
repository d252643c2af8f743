"""Errors that are the user's to mend. Any other exception is a bug of ours."""

from collections.abc import Iterable


class StowerError(Exception):
    """Its text is one line that names the cause. It is shown without a traceback."""


class Unsupported(StowerError):
    """Its text names something that a driver cannot do. The front door says which driver."""


def unknown(what: str, word: str, known: Iterable[str], listed: bool = False) -> StowerError:
    """The error for a word that is not known. With `listed` it always names those that are."""
    import difflib  # Here, so that a command that has no mistake starts faster.

    choices = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    hints = [f"known: {', '.join(choices) or 'none'}"] * (listed or not nearest)
    hints += (f"did you mean {each!r}?" for each in nearest)
    return StowerError(f"unknown {what} {word[:80]!r}; {'; '.join(hints)}")
