"""Reads a table's points in time. How they are written is decided for the whole table at once."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import NamedTuple

from stower.common.errors import StowerError
from stower.simulation.amounts import read_span
from stower.simulation.columns import MOMENTS
from stower.simulation.table import Row, Table, quoted

DATE_ORDERS = ("dmy", "mdy", "ymd")
_SPAN = re.compile(
    r"[0-9][0-9.,' ]*(e[+-]?[0-9]+)?[a-z]*|([0-9.]+[dhms]+ ?)+|([0-9]+-)?[0-9:]+(\.[0-9]+)?", re.I
)
_NUMERIC_DATE = re.compile(
    r"(?<![0-9:])([0-9]{1,4})([-/.]) ?([0-9]{1,2})\2 ?([0-9]{4}|[0-9]{1,2})\b"
)
_CLOCK_WITHOUT_COLONS = re.compile(r"(?<=[0-9][ T])[0-9]{1,2}([.-][0-9]{2}){1,2}$")
_SERIAL_DAYS = range(36526, 54789)  # A spreadsheet numbers the days of 2000 to 2049 so.
_MOST_SECONDS = 1e11  # A Unix time in seconds stays below this, and one in milliseconds is above.
_NO_YEAR = datetime(4, 1, 1)


class _Cell(NamedTuple):
    row: Row
    column: str
    text: str

    def error(self, message: str) -> StowerError:
        return self.row.error(self.column, f"{self.text[:80]!r} {message}")


class Timestamps:
    """A date with no time zone counts as UTC, so a file gives the same result on every machine."""

    def __init__(self, table: Table, date_order: str | None) -> None:
        self._table = table
        self._first: dict[str, _Cell] = {}  # This has the first cell of each notation.
        self._order = self._date_order(date_order)
        for column in MOMENTS:
            if column in table.titles and not table.units.get(column):
                self._check_bare_numbers(column)

    def read(self, row: Row, column: str, default: float) -> float:
        if not (text := row.cells.get(column)):
            return default
        if _SPAN.fullmatch(text) and not _NUMERIC_DATE.match(text):
            notation, seconds = "a number", row.number(column, read_span, default)
        else:
            moment = row.get(column, self._parse_date, _NO_YEAR)
            notation = "a date with a time zone" if moment.tzinfo else "a date with no time zone"
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        if notation not in self._first:
            cell = _Cell(row, column, text)
            for other, first in self._first.items():
                raise cell.error(
                    f"is {notation}, and {first.text[:80]!r} on line {first.row.line} is {other}; "
                    "write all times in one way"
                )
            self._first[notation] = cell
        return seconds

    def _parse_date(self, text: str) -> datetime:
        if ":" not in text and (clock := _CLOCK_WITHOUT_COLONS.search(text)):
            # Both parsers would take the minutes of 09.30 for a fraction, and of 09-30 for a zone.
            text = text[: clock.start()] + re.sub("[.-]", ":", clock[0])
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            from dateutil import parser  # Most lists have no other dates than ISO 8601's.
        numeric = _NUMERIC_DATE.search(text)
        order = self._order if numeric and len(numeric[1]) <= 2 else ""
        try:
            moment = parser.parse(
                re.sub(r"(GMT|UTC)(?=[+-])", "", text),  # dateutil reads GMT+1 as POSIX does: west.
                default=_NO_YEAR,
                dayfirst=order == "dmy",
                yearfirst=order == "ymd",
                tzinfos=_zone,
            )
        except (ValueError, OverflowError):
            raise StowerError(
                f"{text[:80]!r} is neither seconds nor a date such as 2030-01-31 22:00"
            ) from None
        if moment.year == _NO_YEAR.year:
            raise StowerError(f"{text[:80]!r} has no year; write it as in 2030-01-31 22:00")
        return moment

    def _cells(self, *columns: str) -> Iterator[_Cell]:
        for row in self._table.rows:
            for column in columns:
                if column in row.cells:
                    yield _Cell(row, column, row.cells[column])

    def _date_order(self, given: str | None) -> str:
        """Return the one order of day, month and year that all the dates such as 2/3/26 allow."""
        dates: dict[tuple[int, int, int], _Cell] = {}
        has_dots = has_short_years = True
        for cell in self._cells(*MOMENTS):
            if (match := _NUMERIC_DATE.search(cell.text)) and len(match[1]) <= 2:
                dates.setdefault((int(match[1]), int(match[3]), int(match[4])), cell)
                has_dots = has_dots and match[2] == "."
                has_short_years = has_short_years and len(match[4]) <= 2
        if given and not dates:
            self._table.notes.append(f"{self._table.name} has no date that needs --date-order")
        if not dates:
            return ""

        day_first = next((cell for date, cell in dates.items() if date[0] > 12), None)
        month_first = next((cell for date, cell in dates.items() if date[1] > 12), None)
        if given:
            if against := (day_first if given == "mdy" else month_first):
                raise against.error(f"is not a date in the order {given}")
            if given == "ymd" and not has_short_years:
                raise next(iter(dates.values())).error("is not a date in the order ymd")
            return given
        if day_first and month_first:
            raise month_first.error(
                f"has the month first, and {day_first.text[:80]!r} on line {day_first.row.line} "
                "the day; write all dates in one way"
            )
        first = next(iter(dates.values()))
        firsts, _, lasts = map(set, zip(*dates, strict=True))
        if has_short_years and not month_first and len(lasts) > len(firsts):
            raise first.error("may begin with the year; give --date-order ymd, dmy or mdy")
        if month_first:
            return "mdy"
        # Nobody writes the month first with dots, and within one day the order changes no wait.
        if day_first or has_dots or (len(dates) == 1 and not self._has_other_dates()):
            return "dmy"
        raise first.error(
            "may have the day or the month first, and no other date decides it; give "
            "--date-order dmy or --date-order mdy"
        )

    def _has_other_dates(self) -> bool:
        matches = (_NUMERIC_DATE.search(cell.text) for cell in self._cells(*MOMENTS))
        return any(not match or len(match[1]) > 2 for match in matches)

    def _check_bare_numbers(self, column: str) -> None:
        """Refuse a column of numbers that are more likely something else than seconds."""
        numbers = []
        for cell in self._cells(column):
            plain = cell.row.number(column, str, "")
            if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", plain):
                return
            numbers.append(float(plain))
        if not numbers:
            return
        first = next(self._cells(column))

        def choice(unit: str) -> str:
            return f"{self._table.flag} {column}_{unit}={quoted(self._table.titles[column])}"

        if all(int(number) in _SERIAL_DAYS for number in numbers):
            raise first.error(
                f"and the rest of its column look like a spreadsheet's dates, saved as numbers; "
                f"give {choice('days')} if they are, or {choice('s')} if they are seconds"
            )
        if all(re.fullmatch(r"20[0-4].(0.|1[0-2])[0-3].(.{4}|.{6})?", f"{n:.0f}") for n in numbers):
            raise first.error(
                "and the rest of its column look like dates; write them as in 2030-01-31 22:00, "
                f"or give {choice('s')} if they are seconds"
            )
        if max(numbers) >= _MOST_SECONDS:
            raise first.error(
                f"begins a column whose numbers are too large for seconds; give {choice('ms')} "
                f"or {choice('us')}"
            )


def _zone(name: str | None, offset: int | None) -> tzinfo | None:
    if offset is not None:
        return timezone(timedelta(seconds=offset))
    if name:
        raise StowerError(f"{name} can name several time zones; write an offset such as +01:00")
    return None
