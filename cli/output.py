"""Tables and JSON for the terminal."""

import argparse
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from stower.common.units import printable, show_bytes

Row = Mapping[str, Any]
Columns = Mapping[str, Callable[[Row], object]]


def add_format_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", type=str.lower, choices=("table", "json"), default="table")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_rows(args: argparse.Namespace, rows: Sequence[Row], columns: Columns) -> None:
    if args.format == "json":
        print_json(rows)
    else:
        print_table([columns, *([cell(row) for cell in columns.values()] for row in rows)])


def print_table(rows: Iterable[Iterable[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("   ".join(map(str.ljust, row, widths)).rstrip())


def show_room(room: Row) -> str:
    parts = [f"{room['cpus']:g} CPU"] if "cpus" in room else []
    parts += [show_bytes(room["memory"])] if "memory" in room else []
    if room.get("gpus") or list(room) == ["gpus"]:
        parts.append(f"{room['gpus']:g} GPU")
    return ", ".join(parts)


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."
