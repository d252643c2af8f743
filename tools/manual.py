"""Writes the manual's reference of commands and settings. `make manual` runs this module."""

import argparse
import dataclasses
import re
import sys
from pathlib import Path

from stower.cli.base.config import SECTIONS, add_options
from stower.cli.base.examples import EXAMPLES
from stower.cli.commands import COMMANDS
from stower.cli.completion import parser_of
from stower.common.config.settings import FlavorSettings, MachineType, SiteSettings
from stower.common.errors import StowerError
from tools import options

DOCS = options.ROOT / "docs"
_TABLES = SECTIONS | {
    "framework.sites.NAME": (SiteSettings,),
    "framework.flavors.NAME": (FlavorSettings,),
    "pool.types.NAME": (MachineType,),
}
_TIME_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SIZE_UNITS = {"g": 1 << 30, "m": 1 << 20, "k": 1 << 10}
_CONNECTION_FLAGS = {"host", "dir"}


def _markdown(text: str) -> str:
    """Set the flags, variables and example values of a help text as code."""
    code = r"`[^`]*`|(?<![\w-])--[a-z-]+|[^\s(]*[=*_$][^\s;)]*[^\s,;)]"
    return re.sub(code, lambda found: f"`{found[0].strip('`')}`", " ".join(text.split()))


def _table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(headings)} |", "|---" * len(headings) + "|"]
    for row in rows:
        cells = (cell.replace("|", r"\|") for cell in row)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _setting_flags(*kinds: type) -> dict[str, str]:
    parser = argparse.ArgumentParser(add_help=False)
    add_options(parser, *kinds)
    return {action.dest: action.option_strings[0] for action in parser._actions}


def _default(field: dataclasses.Field) -> str:
    """Return a default as a person would write it: the first spelling that is read back as it."""
    value = field.default
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    if isinstance(value, str) and value:
        return f"`{value}`"
    if not isinstance(value, int | float):
        return ""
    units = _TIME_UNITS if isinstance(value, float) else _SIZE_UNITS
    with_units = [f"{value / size:g}{unit}" for unit, size in units.items() if value % size == 0]
    for text in [*(with_units if value else ()), f"{value:g}", f"{value / 1000:g}"]:
        try:
            if field.metadata["parse"](text) == value:
                return f"`{text}`"
        except StowerError:
            continue
    assert not value, f"the default of {field.name} has no spelling"
    return ""


def _settings(table: str) -> str:
    flags = _setting_flags(*_TABLES[table]) if table in SECTIONS else {}
    rows = []
    for kind in _TABLES[table]:
        for field in dataclasses.fields(kind):
            flag = [f"`{flags[field.name]}`"] if flags else []
            meaning = _markdown(field.metadata["meaning"])
            rows.append([f"`{field.name}`", *flag, _default(field), meaning])
    return _table(["setting", *(["flag"] if flags else []), "default", "meaning"], rows)


def _spelling(action: argparse.Action) -> str:
    """Spell an argument here, since argparse does it differently in each version of Python."""
    value = action.metavar or action.dest.upper()
    if action.choices and not action.metavar:
        value = "|".join(map(str, action.choices))
    if not action.option_strings:
        forms = {"?": "[{}]", "*": "[{}]...", "+": "{}...", argparse.REMAINDER: "[{}]..."}
        return forms.get(action.nargs, "{}").format(value)
    flags = ", ".join(action.option_strings)
    return flags if action.nargs == 0 else f"{flags} {value}"


def _is_setting(action: argparse.Action) -> bool:
    fields = (f for kinds in SECTIONS.values() for kind in kinds for f in dataclasses.fields(kind))
    return any((f.name, f.metadata["meaning"]) == (action.dest, action.help) for f in fields)


def _command(name: str) -> str:
    parser = parser_of(name)
    actions = [a for a in parser._actions if a.help != argparse.SUPPRESS and a.dest != "help"]
    positionals = [_spelling(action) for action in actions if not action.option_strings]
    usage = parser.usage or " ".join([parser.prog, "[OPTION]...", *positionals])
    usage = re.sub(r"\n +", "\n", usage % {"prog": parser.prog})
    parts = [f"### {name}\n", f"{parser.description}\n", f"```text\n{usage}\n```\n"]

    actions.sort(key=lambda action: bool(action.option_strings))
    settings = [action for action in actions if _is_setting(action)]
    own = [action for action in actions if action not in settings]
    if {action.dest for action in own} >= _CONNECTION_FLAGS:
        own = [action for action in own if action.dest not in _CONNECTION_FLAGS]
    rows = [[f"`{_spelling(a)}`", _markdown(a.help % vars(a))] for a in own if a.help]
    if rows:
        parts.append(_table(["argument", "meaning"], rows))
    if rest := [f"`{_spelling(a)}`" for a in own if a.option_strings and not a.help]:
        parts.append(f"{'Other options' if rows else 'Options'}: {'; '.join(rest)}.\n")
    if settings:
        flags = ", ".join(f"`{action.option_strings[0]}`" for action in settings)
        parts.append(f"Flags for [settings](settings.md): {flags}.\n")
    if parser.epilog:
        parts.append(f"{_markdown(parser.epilog)}\n")
    parts.append("```sh\n" + "".join(f"{line}\n" for line in EXAMPLES[name]) + "```\n")
    return "\n".join(parts)


def _commands() -> str:
    rows = [
        [title, ", ".join(f"[`{name}`](#{name})" for name in group)]
        for title, group in COMMANDS.items()
    ]
    parts = [_table(["group", "commands"], rows)]
    for title, group in COMMANDS.items():
        parts += [f"## {title}\n", *map(_command, group)]
    return "\n".join(parts)


def _filled(page: Path, parts: dict[str, str]) -> str:
    """Return a page with each part between its two comments. The rest is written by hand."""
    text = page.read_text()
    for name, part in parts.items():
        begin, end = f"<!-- `make manual` generates: {name} -->\n", "<!-- end -->\n"
        before, found, rest = text.partition(begin)
        assert found and end in rest, f"{page} lacks the comments {begin!r} and {end!r}"
        text = f"{before}{begin}\n{part}\n{end}{rest.partition(end)[2]}"
    return text


def generated_files() -> dict[Path, str]:
    pages = {
        DOCS / "commands.md": {"commands": _commands()},
        DOCS / "settings.md": {table: _settings(table) for table in _TABLES},
    }
    return {page: _filled(page, parts) for page, parts in pages.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only say whether all is current")
    if not parser.parse_args().check:
        for path, text in generated_files().items():
            path.write_text(text)
        return
    files = generated_files() | options.generated_files()
    if stale := [path.name for path, text in files.items() if path.read_text() != text]:
        sys.exit(f"These files are out of date: {', '.join(stale)}. Run `make manual`.")


if __name__ == "__main__":
    main()
