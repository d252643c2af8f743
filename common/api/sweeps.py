"""A sweep is a table of environment variables, with one row for each member of an array."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from stower.common.errors import StowerError
from stower.common.text.files import open_text
from stower.common.text.sheets import Record, Sheet, limited_lines
from stower.common.text.units import plural

LARGEST_ARRAY = 100_000
MOST_COLUMNS = 256
MOST_CHARACTERS = 16_000_000  # This counts every NAME=VALUE of every row.
LINE_VARIABLE = "STOWER_LINE"
FIELD = "StowerEach"  # The sweep travels in this field of the request for an array.
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_SET_BY_STOWER = re.compile(r"STOWER_.*|(CUDA|NVIDIA)_VISIBLE_DEVICES")
_NOT_UTF8 = re.compile("[\ud800-\udfff]")  # Python reads such a file name with surrogates.


class Sweep(NamedTuple):
    columns: list[str]
    rows: list[list[str]]
    notes: tuple[str, ...] = ()  # These name the lines of its file that were left out.


def checked_sweep(columns: Sequence[str], records: Iterable[Record], source: str) -> Sweep:
    """Collect rows that have one cell for each column. Stop at the first that passes a limit."""
    rows: list[list[str]] = []
    characters, names_length = 0, sum(len(name) + 1 for name in columns)
    for line, cells in records:
        text = "".join(cells)
        characters += names_length + len(text)
        if "\0" in text:
            raise StowerError(f"{source} {line}: a variable cannot hold a NUL character")
        if _NOT_UTF8.search(text):
            raise StowerError(f"{source} {line}: a value is not UTF-8, as Docker's API demands")
        if len(rows) == LARGEST_ARRAY:
            raise StowerError(f"{source} {line}: the limit is {LARGEST_ARRAY} members")
        if characters > MOST_CHARACTERS:
            raise StowerError(
                f"{source} {line}: the limit is {MOST_CHARACTERS} characters of variables in all"
            )
        rows.append(cells)
    return Sweep(list(columns), rows)


def check_columns(columns: Sequence[str], place: str) -> None:
    if len(columns) > MOST_COLUMNS:
        raise StowerError(f"{place}: the limit is {MOST_COLUMNS} columns")
    for number, name in enumerate(columns):
        if not _NAME.fullmatch(name):
            better = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
            advice = f"write {better}" if _NAME.fullmatch(better) else "is the header missing?"
            raise StowerError(
                f"{place}: {name[:80]!r} cannot be the name of a variable, which has only "
                f"letters, digits and _, and begins with no digit; {advice}"
            )
        if name in columns[:number]:
            raise StowerError(f"{place}: two columns are named {name}")
        if name != LINE_VARIABLE and _SET_BY_STOWER.fullmatch(name):
            raise StowerError(f"{place}: the name {name} is Stower's own; give the column another")


def read_lines(path: Path | None) -> Sweep:
    """Read a file for `--each-line`. None stands for standard input."""
    name = str(path or "standard input")
    with open_text(path) as file:
        lines = enumerate(limited_lines(file, name), 1)
        records = (Record(n, [line.removesuffix("\n")]) for n, line in lines if line.strip())
        sweep = checked_sweep([LINE_VARIABLE], records, f"{name}, line")
    if not sweep.rows:
        raise StowerError(f"{name} is empty")
    return sweep


def read_csv(path: Path | None) -> Sweep:
    """Read a file for `--each`. None stands for standard input."""
    from stower.common.text import margins  # Importing this late lets other runs start faster.

    name = str(path or "standard input")
    with open_text(path) as file:
        sheet = Sheet(limited_lines(file, name), name, _header_score)
        _check_titles(sheet)
        columns = sheet.header.filled
        place = f"{name}, line {sheet.header.line}"
        if sheet.titles:
            place += f" (line {sheet.titles[0].line} was read as a title)"
        check_columns(columns, place)
        checked, kept = itertools.tee(_named_cells(sheet))
        checked_sweep(columns, checked, f"{name}, line")
        records = list(kept)
    if not records:
        raise StowerError(f"{name} has a header, on line {sheet.header.line}, and no rows")
    if margins.begins_with_units(records):
        raise StowerError(
            f"{name}, line {records[0].line}: {records[0].excerpt} may be a row of units; if so, "
            "delete it, and otherwise move it below another row"
        )
    records = margins.without_totals(records, sheet)
    return Sweep(columns, [record.cells for record in records], tuple(sheet.notes))


def _header_score(words: list[str]) -> int:
    """A row of several names beats a single name, which could be a title."""
    return min(len(words), 2) if all(map(_NAME.fullmatch, words)) else 0


def _check_titles(sheet: Sheet) -> None:
    """Refuse a line above the header that could itself be the header."""
    header, width = sheet.header, len(sheet.header.filled)
    for title in sheet.titles:
        words = title.filled
        if words[0].startswith("#") and (len(words) != width or width == 1):
            continue
        is_set_apart = header.line > title.line + 1 and len(sheet.titles) == 1
        # In a single column, a header can be told from a value only if the values are no names.
        has_names_below = any(_header_score(row.filled) for row in sheet.first_rows[:1])
        if len(words) > 1 or (width == 1 and (has_names_below or not is_set_apart)):
            check_columns(words, f"{sheet.name}, line {title.line}")
        if _NAME.fullmatch(words[0]) and not is_set_apart:
            raise StowerError(
                f"{sheet.name}, line {header.line}: it has {width} values, and line {title.line} "
                f"names one column; quote a value that holds {sheet.delimiter!r}, or name every "
                f"column. If line {title.line} is a title, put an empty line below it"
            )


def _named_cells(sheet: Sheet) -> Iterator[Record]:
    """Check each row against the header, and leave out the columns that are empty throughout."""
    header, delimiter, name = sheet.header, sheet.delimiter, sheet.name
    places = [n for n, title in enumerate(header.cells) if title.strip()]
    titles = [header.cells[n] for n in places]
    for record in sheet.rows:
        line, cells = record
        if len(cells) <= places[-1]:
            raise StowerError(
                f"{name}, line {line}: it has {plural(len(cells), 'cell')} and the header "
                f"{places[-1] + 1}; write a {delimiter!r} before an empty cell too"
            )
        if len(header.cells) == 1 and len(cells) > 1:
            raise StowerError(
                f"{name}, line {line}: the header names one column, so quote a value that "
                f"holds {delimiter!r}"
            )
        values = [cells[n] for n in places]
        if len(cells) > len(places) and len(record.filled) > len(Record(line, values).filled):
            extra = next(n for n, cell in enumerate(cells) if cell.strip() and n not in places)
            advice = f"name its column, or quote a value that holds {delimiter!r}"
            if extra == 0:
                advice = "name its column, or leave it out, as pandas does with index=False"
            elif line == header.line + 1 and _header_score(record.filled):
                advice += f". If this line is the header, delete line {header.line}"
            raise StowerError(
                f"{name}, line {line}: cell {extra + 1} has a value, and no name in the header; "
                f"{advice}"
            )
        if values == titles:
            raise StowerError(f"{name}, line {line}: it repeats the header; delete it")
        yield Record(line, values)
