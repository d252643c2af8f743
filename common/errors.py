"""Errors that are the user's to mend. Any other exception is a bug of ours."""

from collections.abc import Iterable


class StowerError(Exception):
    """Its text is one line that names the cause. It is shown without a traceback."""


def unknown(what: str, word: str, known: Iterable[str]) -> StowerError:
    """The error for a word that is not among the known ones."""
    import difflib  # Here, so that a command that has no mistake starts faster.

    choices = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"known: {', '.join(choices)}"
    return StowerError(f"unknown {what} {word[:80]!r}; {hint}")
