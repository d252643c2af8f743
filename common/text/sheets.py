"""Splits a CSV file, as people and spreadsheets save it, into a header and rows of cells."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TextIO

from stower.common.errors import StowerError

DELIMITERS = ",;\t|"
LONGEST_LINE = 64 << 10
_SAMPLE_LINES = 30  # The header is among this many first lines that are not empty.
_SNIFFED_CHARACTERS = 2048  # The time that csv.Sniffer takes grows faster than its sample.
_WORD = re.compile(f'"([^"]*)"|([^"{DELIMITERS}]+)')
_MARKUP = re.compile(r"```\w*|:?[-=]{3,}:?")  # This is Markdown's fence, or a rule under a header.


class Record(NamedTuple):
    line: int  # The row begins on this line. A quoted cell may go on over further lines.
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [text for cell in self.cells if (text := cell.strip())]

    @property
    def excerpt(self) -> str:
        return repr(" ".join(self.filled)[:60])


def limited_lines(file: TextIO, name: str) -> Iterator[str]:
    """Yield a file's lines. A file without line ends is refused before it fills the memory."""
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
        if len(line) >= LONGEST_LINE:
            raise StowerError(f"{name}, line {number}: the limit is {LONGEST_LINE} characters")
        yield line


def first_lines(lines: Iterator[str]) -> list[str]:
    """Take enough lines to find the header in. Empty lines are kept, so that the count holds."""
    taken, filled = [], 0
    for line in lines:
        taken.append(line)
        filled += bool(line.strip())
        if filled == _SAMPLE_LINES:
            break
    return taken


class Sheet:
    """A file's `header`, the `titles` above the header, and the `rows` below it.

    No row is empty. `notes` tells the user of each line with text that is neither header nor row.
    """

    def __init__(self, lines: Iterator[str], name: str, score: Callable[[list[str]], int]) -> None:
        """`score` says how much some words look like a header. The first best row is the header."""
        self.name = name
        self._left_out: list[tuple[Record, str]] = []
        start = first_lines(lines)
        sample = [line for line in start if line.strip()]
        if sample and (hint := re.fullmatch(r'"?sep=([^"\s]|\t)"?[,;\s]*', sample[0], re.I)):
            self.delimiter = hint[1]
            start[start.index(sample[0])] = "\n"
        else:
            self.delimiter = self._delimiter(sample, score)

        records = self._records(itertools.chain(start, lines))
        top = list(itertools.islice(records, _SAMPLE_LINES))
        if not top:
            raise StowerError(f"{name} is empty")
        self.header = max(top, key=lambda each: (score(each.filled), len(each.filled) > 1))
        position = top.index(self.header)
        self.titles = top[:position]
        self.first_rows = top[position + 1 :]
        self.rows = itertools.chain(self.first_rows, records)
        for title in self.titles:
            self.leave_out(title, "a title")

    def leave_out(self, record: Record, what: str) -> None:
        self._left_out.append((record, what))

    @property
    def notes(self) -> list[str]:
        """Return one sentence for each kind of line that has been left out so far."""
        by_kind: dict[str, list[Record]] = {}
        for record, what in sorted(self._left_out):
            by_kind.setdefault(what, []).append(record)
        return [
            f"{self.name}, line {first.line}: left out {first.excerpt} as {what}"
            + (f", and {len(others)} more like it" if others else "")
            for what, (first, *others) in by_kind.items()
        ]

    def _delimiter(self, sample: list[str], score: Callable[[list[str]], int]) -> str:
        """Only a character of the header can be the delimiter, whatever titles and values hold."""

        def rank(line: str) -> tuple[int, bool]:
            words = [text for match in _WORD.findall(line) if (text := "".join(match).strip())]
            return score(words), len(words) > 1

        header = max(sample, key=rank, default="")
        candidates = "".join(each for each in DELIMITERS if each in re.sub('"[^"]*"', "", header))
        if len(candidates) < 2:
            return candidates or ","
        table = "".join(sample[sample.index(header) :])[:_SNIFFED_CHARACTERS]
        try:
            return csv.Sniffer().sniff(table, candidates).delimiter
        except csv.Error:
            raise StowerError(
                f"{self.name}: any of {candidates!r} could separate its cells; say which in a "
                f"first line such as sep={candidates[0]}"
            ) from None

    def _records(self, lines: Iterator[str]) -> Iterator[Record]:
        source: list[str] = []  # These are the lines of the row that is being read.

        def remembered() -> Iterator[str]:
            for line in lines:
                source.append(line)
                yield line

        reader = csv.reader(
            remembered(), delimiter=self.delimiter, skipinitialspace=True, strict=True
        )
        line = 1
        try:
            for cells in reader:
                text = "".join(source)
                source.clear()
                record = Record(line, [_trimmed(cell, text) for cell in cells])
                line = reader.line_num + 1
                if not (filled := record.filled):
                    continue
                if all(map(_MARKUP.fullmatch, filled)) and '"' not in text:
                    self.leave_out(record, "markup")
                else:
                    yield record
        except csv.Error:
            raise StowerError(
                f"{self.name}, line {line}: a quote is not closed where its cell ends; "
                'within quotes, write a quote as ""'
            ) from None


def _trimmed(cell: str, row_text: str) -> str:
    """Spaces around a cell only line the columns up, unless they are within quotes."""
    bare = cell.strip()
    if bare == cell or '"' + cell.replace('"', '""') + '"' in row_text:
        return cell
    return bare
