"""Tells a file's format from its content, and reads the file as a table."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from stower.common.errors import StowerError
from stower.common.text.files import open_text
from stower.common.text.sheets import Sheet, first_lines, limited_lines
from stower.simulation.columns import NODE_COLUMNS, TASK_COLUMNS, squashed
from stower.simulation.formats import history, philly, research, slurm, swf
from stower.simulation.formats.format import NEVER_RAN, Format
from stower.simulation.table import Choices, Row, Table

TASK_FLAG, NODE_FLAG = "--column", "--node-column"


def _convert_plain(table: Table) -> None:
    def reason(row: Row) -> str:
        has_run = not row.is_blank("start") or row.cells.get("duration", "").strip("0:.")
        return "" if has_run else NEVER_RAN

    table.leave_out(reason)


_TASK_FORMATS = (
    slurm.SACCT,
    history.HISTORY,
    research.ALIBABA_2020,
    research.ALIBABA_2023,
    research.HELIOS,
    research.GOOGLE,
    Format(lambda titles: True, TASK_COLUMNS, _convert_plain),
)
_NODE_FORMAT = Format(lambda titles: True, NODE_COLUMNS, lambda table: None)


def read_node_table(path: Path, choices: Choices) -> Table:
    with open_text(path) as file:
        lines = limited_lines(file, str(path))
        return _read_sheet(lines, str(path), [_NODE_FORMAT], choices, NODE_FLAG)


def read_task_table(path: Path, choices: Choices) -> Table:
    name = str(path)
    with open_text(path) as file:
        rest = limited_lines(file, name)
        start = first_lines(rest)
        lines = itertools.chain(start, rest)
        if swf.is_swf(start):
            return swf.read_swf(lines, name, choices, TASK_FLAG)
        if philly.is_json(start):
            return philly.read_philly(lines, name, choices, TASK_FLAG)
        if len(start) > 1 and "JobID" in start[0].split() and re.match("-+ -+", start[1]):
            raise StowerError(
                f"{name}: sacct cuts values short in this layout; export with: {slurm.COMMAND}"
            )
        return _read_sheet(lines, name, _TASK_FORMATS, choices, TASK_FLAG)


def _read_sheet(
    lines: Iterator[str], name: str, formats: Sequence[Format], choices: Choices, flag: str
) -> Table:
    known = {title for each in formats for title, column in each.words.items() if column.name}
    known.update(squashed(title) for title in choices.values() if title)
    sheet = Sheet(lines, name, lambda words: len(known.intersection(map(squashed, words))))
    titles = set(map(squashed, sheet.header.cells))
    chosen = next(each for each in formats if each.matches(titles))
    table = Table(name, sheet.header, chosen.words, choices, flag)
    table.add_sheet(sheet)
    chosen.convert(table)
    return table
