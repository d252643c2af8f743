"""Reads the sizes and spans of time in cells, which may end in any unit that a title may."""

import re
from collections.abc import Mapping
from decimal import Decimal

from stower.common.errors import StowerError
from stower.common.text.units import MIB, parse_bytes, parse_milli, parse_seconds
from stower.simulation.columns import BYTES, PROCESSORS, SECONDS

_LARGEST_IN_MIB = 1 << 24
_AMOUNT = re.compile(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([a-zA-Z]*)")
_CLOCK = re.compile(
    r"(?:([0-9]{1,6})(?:-| days?,? ))?([0-9]{1,9}):([0-5][0-9]):([0-5][0-9](?:\.[0-9]+)?)"
)


def _scaled(text: str, units: Mapping[str, Decimal], bare: int = 1) -> Decimal | None:
    match = _AMOUNT.fullmatch(text)
    if not match or (match[2] and match[2].lower() not in units):
        return None
    return Decimal(match[1]) * units.get(match[2].lower(), bare)


def read_milli(text: str) -> int:
    """Read a number of CPUs or GPUs, in thousandths."""
    amount = _scaled(text, PROCESSORS)
    if amount is None or amount > 1_000_000:
        return parse_milli(text)
    return max(round(amount * 1000), 1) if amount else 0


def read_bytes(text: str) -> int:
    """A bare number is MiB, unless no machine has so many."""
    size = _scaled(text, BYTES)
    if size is None:
        return parse_bytes(text)
    if text[-1].isdecimal() and size < _LARGEST_IN_MIB:
        size *= MIB
    return parse_bytes(str(int(size)))


def read_span(text: str) -> float:
    """Read seconds, `1h30m`, `90 min`, `1:30:00` or `2-01:30:00`."""
    if (seconds := _scaled(text, SECONDS)) is not None:
        # A spreadsheet keeps a time as a fraction of a day, with an error in the last digit.
        return float(round(seconds, 3) if text.endswith("days") else seconds)
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, rest = (float(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + rest
    if re.fullmatch(r"[0-9]+:[0-9]{2}", text):
        raise StowerError(f"{text!r} may be hours or minutes; write {text}:00 or 0:{text}")
    return parse_seconds(re.sub(r"(?<=[a-z]) ", "", text))
