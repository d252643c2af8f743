"""Recognises the rows that frame a sheet's data: units below the header, and totals at the end."""

import re
from collections.abc import Sequence
from decimal import Decimal

from stower.common.errors import StowerError
from stower.common.text.numbers import readings
from stower.common.text.sheets import Record, Sheet

_TOTAL = re.compile(
    r"((grand |sub-?)?totals?|sum|summe|gesamt|totale|totaal|итого|合计|合計|总计):?", re.IGNORECASE
)
_UNIT = re.compile(
    r"[-#%\u2013\u2014]|\(\D*\)|\[\D*\]|[kmgt]i?b|bytes|[mu]?s|secs?|seconds|mins?|minutes|h|hours"
    r"|days|cores|count",
    re.IGNORECASE,
)


def begins_with_units(rows: Sequence[Record]) -> bool:
    """Whether the first row has only units and dashes, of which one stands above a number."""
    if len(rows) < 2 or not all(map(_UNIT.fullmatch, rows[0].filled)):
        return False
    pairs = zip(rows[0].cells, rows[1].cells, strict=False)
    return any(unit.strip() and readings(value.strip()) for unit, value in pairs)


def without_totals(rows: list[Record], sheet: Sheet) -> list[Record]:
    """Leave out a last row that is surely one of totals, and refuse a row that may be one."""
    if len(rows) < 2:
        return rows
    *above, last = rows
    labelled = next((n for n, row in enumerate(above) if n > 1 and _has_label(row)), None)
    if labelled and sum(_sums_agree(rows[labelled], rows[:labelled])) > 1:
        raise StowerError(
            f"{sheet.name}, line {rows[labelled].line}: {rows[labelled].excerpt} adds up the rows "
            "above it, and more rows follow; delete it, and any other row that is not data"
        )

    has_label, has_gap = _has_label(last), _has_gap(last, above)
    if not has_label and not has_gap:
        return rows
    sums = _sums_agree(last, above)
    adds_up = bool(sums) and all(sums)
    if has_label and adds_up and (has_gap or len(sums) > 1):
        sheet.leave_out(last, "a row of totals")
        return above
    is_doubtful = (has_gap or any(sums)) if has_label else (adds_up and len(above) > 1)
    if is_doubtful:
        raise StowerError(
            f"{sheet.name}, line {last.line}: {last.excerpt} may be a row of totals; if so, delete "
            "it, and otherwise move it to the top of the rows"
        )
    return rows


def _has_label(row: Record) -> bool:
    return any(map(_TOTAL.fullmatch, row.filled[:1]))


def _cell(row: Record, column: int) -> str:
    return row.cells[column].strip() if column < len(row.cells) else ""


def _has_gap(row: Record, above: Sequence[Record]) -> bool:
    """Whether the row leaves a column empty that every row above it fills."""
    empty = (column for column in range(len(above[0].cells)) if not _cell(row, column))
    return any(all(_cell(each, column) for each in above) for column in empty)


def _sums_agree(row: Record, above: Sequence[Record]) -> list[bool]:
    """Tell for each number in the row, other than 0, whether it is the sum of those above it."""
    answers = []
    for column in range(len(row.cells)):
        totals = readings(_cell(row, column))
        if any(totals.values()):
            parts = [readings(_cell(each, column)) for each in above]
            answers.append(
                any(
                    _rounds_to(Decimal(sum(part.get(mark, 0) for part in parts)), total)
                    for mark, total in totals.items()
                )
            )
    return answers


def _rounds_to(exact: Decimal, shown: Decimal) -> bool:
    last_digit = Decimal(10) ** int(shown.as_tuple().exponent)
    return abs(exact - shown) <= max(last_digit / 2, shown / 10**12)
