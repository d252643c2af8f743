"""Numbers as spreadsheets write them, with either decimal mark and with grouped thousands."""

import re
from decimal import Decimal

_WITH_POINT = re.compile(
    r"(?=\.?[0-9])(?:[1-9][0-9]{0,2}(?:(?:,[0-9]{3})+|(?:[\s'][0-9]{3})+)|[0-9]*)"
    r"(?:\.[0-9]*)?(?:[eE][+-]?[0-9]{1,2})?"
)
_SWAPPED_MARKS = str.maketrans(",.", ".,")
_LONGEST = 48


def readings(text: str) -> dict[str, Decimal]:
    """Return the text's value under each decimal mark that makes a number of it.

    `2.5` and `1,200.5` have one reading. `1,200` has two that differ, and `12` two that agree.
    """
    if len(text) > _LONGEST:
        return {}
    spellings = {".": text, ",": text.translate(_SWAPPED_MARKS)}
    return {
        mark: Decimal(re.sub(r"[,\s']", "", spelling))
        for mark, spelling in spellings.items()
        if _WITH_POINT.fullmatch(spelling)
    }
