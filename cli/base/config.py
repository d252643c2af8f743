"""Gathers settings from the configuration file, STOWER_* variables and flags, in rising rank."""

import argparse
import dataclasses
import os
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from stower.cli.base.toml_lines import line_of
from stower.common.config.changes import Key, Reading
from stower.common.config.parsers import parse_name
from stower.common.config.paths import CONFIG_FILE, write_private
from stower.common.config.settings import (
    ClusterSettings,
    ExecutorSettings,
    FrameworkSettings,
    KubernetesSettings,
    MasterSettings,
    MesosSettings,
    NodeSettings,
    PoolSettings,
)
from stower.common.errors import StowerError, unknown
from stower.common.text.files import open_text
from stower.common.text.units import parse_int

FORMAT = 1
LARGEST_FILE = 1 << 20
MOST_LOCAL_NODES = 256
SECTIONS: dict[str, tuple[type, ...]] = {
    "cluster": (ClusterSettings,),
    "master": (MasterSettings,),
    "framework": (FrameworkSettings,),
    "pool": (PoolSettings,),
    "mesos": (MesosSettings,),
    "kubernetes": (KubernetesSettings,),
    "executor": (ExecutorSettings, NodeSettings),
}
DRIVERS = ("mesos", "kubernetes")  # Each driver but the native one has a section.

Settings = TypeVar("Settings")
Field = dataclasses.Field[Any]
# This maps each setting's key to its checked text. An entry of a table has a key like
# "labels.disk". Settings stay text until `build`, so that they can be passed on to other processes.
Given = dict[str, str]


def _fields(*kinds: type) -> dict[str, Field]:
    return {field.name: field for kind in kinds for field in dataclasses.fields(kind)}


def _is_table(field: Field | None) -> bool:
    return field is not None and field.default_factory is dict


def _flag(field: Field) -> str:
    """A table's flag sets one entry, so its name is in the singular."""
    name = re.sub("s$", "", re.sub("ies$", "y", field.name)) if _is_table(field) else field.name
    return "--" + name.replace("_", "-")


def _normalized(word: str) -> str:
    return word.lower().replace("-", "_")


def _find_field(fields: Mapping[str, Field], key: str) -> Field | None:
    """Find the field that `key` begins with. A table may be in the singular, as in label.disk."""
    word, dot, _ = key.partition(".")
    name = _normalized(word)
    return fields[f"{name}s"] if dot and f"{name}s" in fields else fields.get(name)


def _parse(field: Field, key: str, text: str) -> tuple[list[str], object]:
    """Return the names that lead to a setting's value, outermost first, and the value."""
    entry = key.partition(".")[2]
    if _is_table(field) != bool(entry):
        raise StowerError("it takes one value" if entry else "it takes names with values")
    if not entry.isprintable() or "=" in entry:
        raise StowerError("a name holds '=' or a control character")
    if "kind" not in field.metadata:
        return [field.name, entry] if entry else [field.name], field.metadata["parse"](text)
    # The entry is a name, which may have dots as "m5.large" does, and then one of its settings.
    fields, parts = _fields(field.metadata["kind"]), entry.split(".")
    for split in range(1, len(parts)):
        inner_key = ".".join(parts[split:])
        if inner := _find_field(fields, inner_key):
            name = parse_name(".".join(parts[:split]))
            path, value = _parse(inner, inner_key, text)
            return [field.name, name, *path], value
    if len(parts) == 1:
        raise StowerError(f"it takes a table of {', '.join(fields)}")
    raise unknown("setting", parts[-1], fields)


def _check(
    kinds: tuple[type, ...], key: str, text: str, place: str, *other_keys: str
) -> tuple[str, str]:
    """Return the setting's proper key and its text, or raise an error that names `place`."""
    fields, key = _fields(*kinds), key.strip()
    if (field := _find_field(fields, key)) is None:
        word = key.partition(".")[0]
        if (name := _normalized(word)) in _fields(ClusterSettings):
            raise StowerError(f"{place}: {name} belongs at the top of the file, before any table")
        raise StowerError(f"{place}: {unknown('setting', word, [*fields, *other_keys])}")
    try:
        path, _ = _parse(field, key, text)
    except StowerError as error:
        raise StowerError(f"{place}: {key}: {error}") from None
    return ".".join(path), text


def build(kind: type[Settings], given: Given) -> Settings:
    """Make the settings of this kind. `given` may hold the settings of other kinds too."""
    fields = _fields(kind)
    document: dict[str, Any] = {}
    for key, text in given.items():
        if field := _find_field(fields, key):
            path, value = _parse(field, key, text)
            table = document
            for name in path[:-1]:
                table = table.setdefault(name, {})
            table[path[-1]] = value
    return msgspec.convert(document, kind)


def build_pool(given: Given) -> PoolSettings:
    """Make the pool of a real cluster, which needs both a provider and types if it is given."""
    pool = build(PoolSettings, given)
    if given and not (pool.provider and pool.types):
        raise StowerError("[pool] needs a provider, and a type such as [pool.types.small]")
    return pool


def for_bought_nodes(executor: Given) -> Given:
    """Return the executors' settings that a machine type does not give."""
    shared = {*_fields(ExecutorSettings), "engine", "report_interval"}
    return {key: text for key, text in executor.items() if key in shared}


def as_flags(section: str, given: Given) -> list[str]:
    fields = _fields(*SECTIONS[section])
    flags = []
    for key, text in given.items():
        name, _, entry = key.partition(".")
        value = f"{entry}={text}" if entry else text
        flags.append(f"{_flag(fields[name])}={value}")
    return flags


def add_options(
    parser: argparse.ArgumentParser, *kinds: type, without: str = "", only: Collection[str] = ()
) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="a TOML file of settings")
    for name, field in _fields(*kinds).items():
        if name != without and (name in only or not only):
            shape: dict[str, Any] = {"metavar": "NAME=VALUE" if _is_table(field) else "VALUE"}
            if field.type is bool:  # The flag may stand alone, or be given as --flag=false.
                shape |= {"nargs": "?", "const": "true"}
            meaning = field.metadata["meaning"]
            parser.add_argument(_flag(field), dest=name, action="append", help=meaning, **shape)


class Config:
    def __init__(self, args: argparse.Namespace, folder: Path | None = None) -> None:
        """The folder's own file has the lowest rank."""
        self._args = args
        self._file: dict[str, Given] = {section: {} for section in SECTIONS}
        self._texts: dict[Path, str] = {}
        self.nodes: list[Given] = []
        path = args.config or os.environ.get("STOWER_CONFIG")
        self.further_file = Path(path).absolute() if path else None
        if folder is not None and os.path.exists(folder / CONFIG_FILE):
            self._read(folder / CONFIG_FILE)
        if path:
            self._read(Path(path))

    @property
    def can_be_read_again(self) -> bool:
        """This is false if `--config` names a pipe, or one of this process's own open files."""
        if (path := self.further_file) is None:
            return True
        return path.is_file() and not str(path).startswith(("/dev/fd/", "/dev/stdin", "/proc/"))

    def given(self, section: str) -> Given:
        return self._file[section] | self.overrides(section)

    def overrides(self, section: str) -> Given:
        """Return what variables and flags give."""
        return dict(self._variables(section)) | dict(self._flags(section))

    def checked(self, kind: type[Settings], section: str) -> Settings:
        """Build settings. If some of a file contradict each other, the error has the line."""
        given = self.given(section)
        try:
            return build(kind, given)
        except StowerError as error:
            for path, text in self._texts.items():
                if line := line_of(error, text, partial(_build_alone, kind, section, path)):
                    raise StowerError(f"{path}: [{section}]: {error} (at line {line})") from None
            raise

    def reading(self) -> Reading:
        """Return what a framework follows, after a check of all that the files have."""
        for section, kinds in SECTIONS.items():
            for kind in kinds:
                self.checked(kind, section)
        build_pool(self.given("pool"))
        in_files, overrides = self._file["framework"], self.overrides("framework")
        sections = self._file | {"framework": in_files | overrides}
        sections["node"] = {
            f"{number}.{name}": text
            for number, node in enumerate(self.nodes, 1)
            for name, text in node.items()
        } | ({"count": str(len(self.nodes))} if self.nodes else {})
        return Reading(
            [str(path.absolute()) for path in self._texts],
            build(FrameworkSettings, sections["framework"]),
            {Key(table, key): text for table in sections for key, text in sections[table].items()},
            [
                Key("framework", key)
                for key, text in in_files.items()
                if overrides.get(key, text) != text
            ],
        )

    def check_driver(self, driver: str) -> None:
        for other in DRIVERS:
            if other != driver and (given := self.given(other)):
                raise StowerError(f"{min(given)} goes with `stower framework --driver {other}`")

    def _read(self, path: Path) -> None:
        with open_text(path) as file:
            text = file.read(LARGEST_FILE + 1)
        if len(text) > LARGEST_FILE:
            raise StowerError(f"{path} is larger than the limit of {LARGEST_FILE} bytes")
        try:
            document = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise StowerError(f"{path}: {error}") from None
        try:
            sections, nodes = _sorted_out(path, document)
        except StowerError as error:
            line = line_of(error, text, partial(_sorted_out, path))
            raise StowerError(f"{error} (at line {line})") from None
        for section, given in sections.items():
            self._file[section] |= given
        self.nodes += nodes
        self._texts[path] = text

    def _variables(self, section: str) -> Iterator[tuple[str, str]]:
        prefix, kinds = f"STOWER_{section.upper()}_", SECTIONS[section]
        variables = {name: text for name, text in os.environ.items() if not _is_link(name, text)}
        for name in _fields(*kinds):
            if f"STOWER_{name.upper()}" in variables:
                raise StowerError(
                    f"unknown variable STOWER_{name.upper()}; did you mean {prefix}{name.upper()}?"
                )
        for variable, text in variables.items():
            if variable.startswith(prefix):
                name = variable.removeprefix(prefix).lower()
                texts = re.split("[,;]", text) if _is_table(_fields(*kinds).get(name)) else [text]
                yield from _values(kinds, name, texts, variable)

    def _flags(self, section: str) -> Iterator[tuple[str, str]]:
        for name, field in _fields(*SECTIONS[section]).items():
            texts = getattr(self._args, name, None) or []
            if texts and isinstance(field.default, frozenset | tuple):
                texts = [",".join(texts)]
            yield from _values(SECTIONS[section], name, texts, _flag(field))


def _sorted_out(path: Path, document: dict[str, Any]) -> tuple[dict[str, Given], list[Given]]:
    """Check a file's settings. Return those of each section, and those of each [[node]]."""
    sections: dict[str, Given] = {section: {} for section in SECTIONS}
    nodes: list[Given] = []
    for title, value in document.items():
        section = title.lower()
        if section == "version":
            if str(value) != str(FORMAT):
                raise StowerError(f"{path}: version: this Stower reads {FORMAT}, not {value!r}")
        elif section == "node":
            for number, table in enumerate(value if isinstance(value, list) else [value], 1):
                place = f"{path}: [[node]] {number}"
                nodes += _nodes(_pairs(table, place), place)
        elif section in SECTIONS:
            place = f"{path}: [{title}]"
            sections[section] |= _table(SECTIONS[section], _pairs(value, place), place)
        elif _normalized(title) in _fields(ClusterSettings):
            pairs = _pairs({title: value}, str(path))
            sections["cluster"] |= _table(SECTIONS["cluster"], pairs, str(path))
        else:
            raise StowerError(f"{path}: {_misplaced(title)}")
    return sections, nodes


def _build_alone(kind: type, section: str, path: Path, document: dict[str, Any]) -> None:
    build(kind, _sorted_out(path, document)[0][section])


def _is_link(name: str, text: str) -> bool:
    """Say whether Kubernetes or Docker set this variable for a service such as `stower-master`.

    Two of their names can also be settings, and those are told apart by their values.
    """
    if name.endswith("_PORT") and re.match("(tcp|udp|sctp)://", text):
        return True
    if name.endswith("_NAME") and text.startswith("/"):  # Docker gives /CONTAINER/ALIAS.
        return True
    return bool(re.search(r"_SERVICE_(HOST$|PORT($|_))|_PORT_\d+_(TCP|UDP|SCTP)($|_)|_ENV_", name))


def _values(
    kinds: tuple[type, ...], name: str, texts: list[str], place: str
) -> Iterator[tuple[str, str]]:
    for text in texts:
        if _is_table(_fields(*kinds).get(name)):
            entry, _, value = text.partition("=")
            yield _check(kinds, f"{name}.{entry.strip()}", value, place)
        else:
            yield _check(kinds, name, text, place)


def _misplaced(key: str) -> str:
    for section, kinds in SECTIONS.items():
        if _normalized(key) in _fields(*kinds):
            return f"{key} belongs under [{section}]"
    return str(unknown("table", key, [*SECTIONS, "node", "version", *_fields(ClusterSettings)]))


def _pairs(table: object, place: str, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Flatten a TOML table into dotted keys, and the texts that flags would have."""
    if not isinstance(table, Mapping):
        raise StowerError(f"{place}: it must be a table of settings")
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _pairs(value, place, f"{prefix}{key}.")
        elif isinstance(value, list):
            yield prefix + key, ",".join(map(str, value))
        else:
            yield prefix + key, str(value).lower() if isinstance(value, bool) else str(value)


def _table(
    kinds: tuple[type, ...], pairs: Iterable[tuple[str, str]], place: str, *other_keys: str
) -> Given:
    """Check the settings of one table. The caller checks the values of `other_keys`."""
    given: Given = {}
    for spelling, text in pairs:
        key = spelling.strip().lower()
        if key not in other_keys:
            key, _ = _check(kinds, spelling, text, place, *other_keys)
        if key in given:
            raise StowerError(f"{place}: {key} is given twice")
        given[key] = text
    return given


def set_in_file(path: Path, values: Mapping[str, object]) -> None:
    """Set some of the cluster's settings, and keep all else as it was written."""
    import tomlkit  # This is slow to import, and needed only for writing.

    document = tomlkit.document().add("version", tomlkit.item(FORMAT))
    if path.exists():
        with open_text(path) as file:
            try:
                document = tomlkit.parse(file.read())
            except ValueError as error:
                raise StowerError(f"{path}: {error}") from None
    table: Any = next((v for k, v in document.items() if k.lower() == "cluster"), document)
    for name, value in values.items():
        spelt = next((key for key in table if _normalized(key) == name), name)
        table[spelt] = int(value) if isinstance(value, str) and value.isdecimal() else value
    write_private(path, tomlkit.dumps(document).encode())


def parse_spec(spec: str) -> list[Given]:
    """Return the nodes that one --node SPEC stands for."""
    place = f"--node {spec[:200]}"
    parts = [part.partition("=") for part in re.split("[,;]", spec) if part.strip()]
    for key, equals, _ in parts:
        if not equals:
            raise StowerError(f"{place}: {key.strip()!r} is not KEY=VALUE")
    return _nodes(((key, text.strip()) for key, _, text in parts), place)


def _nodes(pairs: Iterator[tuple[str, str]], place: str) -> list[Given]:
    given = _table((NodeSettings,), pairs, place, "count")
    try:
        count = parse_int(given.pop("count", "1"), 1, MOST_LOCAL_NODES)
    except StowerError as error:
        raise StowerError(f"{place}: count: {error}") from None
    if count == 1 or "name" not in given:
        return [dict(given) for _ in range(count)]
    return [given | {"name": f"{given['name']}-{number}"} for number in range(1, count + 1)]
