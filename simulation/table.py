"""A file's rows under our names for its columns. Whatever is wrong is named with its place."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from stower.common.errors import StowerError
from stower.common.text import margins
from stower.common.text.numbers import readings
from stower.common.text.sheets import Record, Sheet
from stower.common.text.units import plural
from stower.simulation.columns import UNITS, Column, Vocabulary, squashed

T = TypeVar("T")
MOST_ROWS = 1_000_000
_NUMBER_AND_UNIT = re.compile(r"([0-9.,][0-9.,' ]*(?:[eE][+-]?[0-9]+)?)([a-zA-Z]*)")

# The user's choice of a title for some of our columns. An empty title says that there is none.
Choices = Mapping[Column, str]


class Row:
    __slots__ = ("_table", "cells", "line")

    def __init__(self, table: "Table", line: int, cells: dict[str, str]) -> None:
        self._table = table
        self.line = line
        self.cells = cells  # These are the cells that are not empty, by our name of their column.

    def get(self, column: str, parse: Callable[[str], T], default: T) -> T:
        if column not in self.cells:
            return default
        try:
            return parse(self.cells[column])
        except StowerError as error:
            raise self.error(column, str(error)) from None

    def number(self, column: str, parse: Callable[[str], T], default: T) -> T:
        """Like `get`, but `parse` sees a number in plain notation, followed by its unit."""
        if column not in self.cells:
            return default
        return self.get(column, lambda text: parse(self._table.plain(column, text)), default)

    def is_blank(self, column: str) -> bool:
        return column in self._table.titles and column not in self.cells

    def error(self, column: str, message: str) -> StowerError:
        place = f", column {self._table.titles[column]}" if column in self._table.titles else ""
        return StowerError(f"{self._table.name}, line {self.line}{place}: {message}")


class Table:
    def __init__(
        self, name: str, header: Record, words: Vocabulary, choices: Choices, flag: str
    ) -> None:
        """`flag` is the option by which the user chooses columns, for use in messages."""
        self.name = name
        self.header = header
        self.flag = flag
        self.delimiter = ","
        self.rows: list[Row] = []
        self.notes: list[str] = []
        self.titles: dict[str, str] = {}  # Each title as the file spells it, by our name.
        self.units: dict[str, str] = {}
        self.declined = {column.name for column, title in choices.items() if not title}
        self.unknown: dict[str, str] = {}  # This has the first value under each unknown title.
        self.jobs_span_nodes = False  # If so, a job that is wider than any node is divided.
        self.gpus_advice = ""  # This says how to export the GPUs, if the format may omit them.
        self._positions: dict[str, int] = {}
        self._unknown_positions: dict[int, str] = {}
        self._marks: dict[str, set[str]] = {}
        self._bind(words, choices)

    @property
    def found(self) -> str:
        """Name the file's columns, for a message."""
        return "its columns are " + ", ".join(title[:40] for title in self.header.filled[:50])

    def _bind(self, words: Vocabulary, choices: Choices) -> None:
        keys = [squashed(title) for title in self.header.cells]
        for column, title in choices.items():
            if title and squashed(title) not in keys:
                raise StowerError(f"{self.name} has no column {title!r}; {self.found}")
            if title:
                self._take(column, keys.index(squashed(title)))
        chosen, taken = {column.name for column in choices}, set(self._positions.values())
        rank = {key: number for number, key in enumerate(words)}
        for position in sorted(range(len(keys)), key=lambda n: rank.get(keys[n], 0)):
            title, known = self.header.cells[position].strip(), words.get(keys[position])
            if position in taken or not keys[position]:
                continue
            if known is None:
                self._unknown_positions[position] = title[:80]
                self.unknown[title[:80]] = ""
            elif known.name in chosen or not known.name:
                continue
            elif known.name not in self.titles:
                self._take(known, position)
            elif known.name not in ("name", "user"):
                raise StowerError(
                    f"{self.name}: columns {self.titles[known.name]} and {title} say the same; "
                    f"choose one, as in {self.flag} {known.name}={quoted(title)}"
                )

    def _take(self, column: Column, position: int) -> None:
        self._positions[column.name] = position
        self.titles[column.name] = self.header.cells[position].strip()
        self.units[column.name] = column.unit

    def add_sheet(self, sheet: Sheet) -> None:
        self.delimiter = sheet.delimiter
        records = []
        for record in sheet.rows:
            if record.cells == sheet.header.cells:
                sheet.leave_out(record, "a repeated header")
            elif record.cells[0].startswith("# ") and len(record.filled) < len(self.titles):
                sheet.leave_out(record, "a comment")
            else:
                self._check_shape(record)
                records.append(record)
                self.check_count(len(records))
        if margins.begins_with_units(records):
            self._take_units(records[0])
            sheet.leave_out(records.pop(0), "a row of units")
        self.add(margins.without_totals(records, sheet))
        self.notes += sheet.notes

    def check_count(self, rows: int) -> None:
        if rows > MOST_ROWS:
            raise StowerError(f"{self.name} has more than the limit of {MOST_ROWS} rows")

    def _check_shape(self, record: Record) -> None:
        width, place = len(self.header.cells), f"{self.name}, line {record.line}"
        if any(map(str.strip, record.cells[width:])):
            raise StowerError(
                f"{place}: it has {len(record.cells)} cells and the header {width}; quote a cell "
                f"that holds {self.delimiter!r}"
            )
        for cell in record.cells:
            # A stray quote, which a later one happens to close, swallows the rows between them.
            if "\n" in cell and cell.partition("\n")[2].count(self.delimiter) >= max(width - 1, 2):
                raise StowerError(f"{place}: a quote is not closed until a later row; close it")

    def _take_units(self, record: Record) -> None:
        for name, position in self._positions.items():
            unit = squashed("".join(record.cells[position : position + 1]))
            if not unit or name not in UNITS:
                continue
            if unit not in UNITS[name]:
                raise Row(self, record.line, {}).error(
                    name, f"{unit!r} is none of the units {', '.join(UNITS[name])}"
                )
            self.units[name] = unit

    def add(self, records: Iterable[Record]) -> None:
        for line, cells in records:
            texts = [cell.strip() for cell in cells]
            texts += [""] * (len(self.header.cells) - len(texts))
            named = {
                name: text if name == "name" else unicodedata.normalize("NFKC", text)
                for name, position in self._positions.items()
                if (text := texts[position])
            }
            for position, title in self._unknown_positions.items():
                self.unknown[title] = self.unknown[title] or texts[position]
            self.rows.append(Row(self, line, named))
            self.check_count(len(self.rows))

    def leave_out(self, reason_of: Callable[[Row], str]) -> None:
        """Drop each row for which there is a reason, such as "that never ran", and say so."""
        reasons = [reason_of(row) for row in self.rows]
        firsts: dict[str, int] = {}
        for row, reason in zip(self.rows, reasons, strict=True):
            firsts.setdefault(reason, row.line)
        for reason, count in Counter(filter(None, reasons)).items():
            where = f"line {firsts[reason]}" + (" and later" if count > 1 else "")
            self.notes.append(f"{self.name}: left out {plural(count, 'row')} {reason} ({where})")
        self.rows = [row for row, reason in zip(self.rows, reasons, strict=True) if not reason]

    def derive(self, column: str, source: str) -> None:
        """Declare that the cells of `column` have been worked out from those of `source`."""
        if source in self.titles and column not in self.declined:
            self.titles.setdefault(column, self.titles[source])

    def plain(self, column: str, text: str) -> str:
        """Rewrite a number, such as `1.024,5`, in plain notation. Other text stays as it is."""
        if text.isdecimal():
            return text + self.units.get(column, "")
        match = _NUMBER_AND_UNIT.fullmatch(text)
        if not match or not (values := readings(match[1].strip())):
            return text
        if len(set(values.values())) > 1:
            value = values[self._decimal_mark(column, text)]
        else:
            value = next(iter(values.values()))
        return f"{value.normalize():f}{match[2] or self.units.get(column, '')}"

    def _decimal_mark(self, column: str, text: str) -> str:
        """Decide what `1,200` means from the rest of its column, or else from the other amounts."""
        marks = self._marks_in([column]) or self._marks_in([*UNITS])
        if len(marks) == 1:
            return next(iter(marks))
        if "." in text and self.delimiter != ";" and "," not in self._marks_in([column]):
            return "."
        raise StowerError(
            f"{text!r} may have a separator of thousands or a decimal mark; write it without "
            "the separator, or with another number of decimals"
        )

    def _marks_in(self, columns: Sequence[str]) -> set[str]:
        for column in columns:
            if column not in self._marks:
                texts = {row.cells.get(column, "") for row in self.rows}
                matches = filter(None, map(_NUMBER_AND_UNIT.fullmatch, texts))
                numbers = (readings(match[1].strip()) for match in matches)
                self._marks[column] = {mark for each in numbers if len(each) == 1 for mark in each}
        return set().union(*(self._marks[column] for column in columns))


def quoted(title: str) -> str:
    """Return a title as it has to be typed in a shell."""
    return title if re.fullmatch(r"\w+", title) else repr(title)
