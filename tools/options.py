"""Writes what follows from the table of job options. `make options` runs this module."""

import json
import re
from pathlib import Path

from stower.framework.core.model.options import LABELS, Option

ROOT = Path(__file__).parent.parent
_FLAGS = '''\
"""The job options as the `stower` command and the Python client know them.

`make options` generates this file from `framework/core/model/options.py`. Importing that table
itself would make `stower run` take twice as long to start.
"""

# fmt: off
# ruff: noqa: E501

from typing import NamedTuple, TypedDict


class JobFlag(NamedTuple):
    flag: str
    label: str
    keyword: str
    metavar: str  # The flag takes no value if this is empty.
    is_list: bool
    help: str


JOB_FLAGS = (
{flags}
)


class JobKeywords(TypedDict, total=False):
{keywords}
'''
_TABLE = re.compile(r"(?<=<!-- `make options` generates this table\. -->\n\n)(\|.*\n)+")


def _flag(option: Option) -> str:
    names = (f"--{option.name}", option.label, option.keyword, option.metavar)
    fields = [*map(json.dumps, names), str(bool(option.most)), json.dumps(option.help)]
    return f"    JobFlag({', '.join(fields)}),"


def _flags_module(options: list[Option]) -> str:
    return _FLAGS.format(
        flags="\n".join(map(_flag, options)),
        keywords="\n".join(f"    {option.keyword}: object" for option in options),
    )


def _row(option: Option) -> list[str]:
    flag = f"--{option.name} {option.metavar}".strip()
    return [
        f"[`{option.label}`]({option.guide})",
        f"`{flag}`" if option.has_flag else "",
        f"`{option.keyword}`" if option.has_flag else "",
        f"`{option.keyword}`" if option.has_column else "",
        f"`{option.example}`",
        option.help,
    ]


def _table(options: list[Option]) -> str:
    rows = ["| label | flag | keyword | column | example | meaning |", "|---|---|---|---|---|---|"]
    for option in options:
        cells = (cell.replace("|", r"\|") for cell in _row(option))
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows) + "\n"


def generated_files() -> dict[Path, str]:
    options = [field.option for field in LABELS.values()]
    reference = ROOT / "docs/reference.md"
    page, found = _TABLE.subn(lambda _: _table(options), reference.read_text())
    assert found == 1, f"{reference} has lost the comment that marks its table of options"
    return {
        ROOT / "common/api/job_flags.py": _flags_module([o for o in options if o.has_flag]),
        reference: page,
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
