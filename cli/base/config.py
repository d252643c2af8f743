"""Gathers settings from the configuration file, STOWER_* variables and flags, in rising rank."""

import argparse
import dataclasses
import os
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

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
    parse_name,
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
DRIVERS = ("mesos", "kubernetes")  # Besides the native one. Each has a section.

Settings = TypeVar("Settings")
Given = dict[str, str]  # Checked text by setting. An entry of a table is "labels.disk".


def _fields(*kinds: type) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for kind in kinds for field in dataclasses.fields(kind)}


def _is_table(field: dataclasses.Field[Any]) -> bool:
    return field.default_factory is dict


def _flag(field: dataclasses.Field[Any]) -> str:
    one = re.sub("s$", "", re.sub("ies$", "y", field.name)) if _is_table(field) else field.name
    return "--" + one.replace("_", "-")


def _check(
    kinds: tuple[type, ...], key: str, text: str, place: str, *extra: str
) -> tuple[str, str]:
    """Return the setting's proper name and its text, or raise an error that names `place`."""
    fields = _fields(*kinds)
    word, dot, entry = key.strip().partition(".")
    name = word.lower().replace("-", "_")
    name = f"{name}s" if dot and f"{name}s" in fields else name
    if name not in fields and name in _fields(ClusterSettings):
        raise StowerError(f"{place}: {name} belongs at the top of the file, before any table")
    if name not in fields:
        raise StowerError(f"{place}: {unknown('setting', word, [*fields, *extra])}")
    try:
        if _is_table(fields[name]) != bool(entry):
            raise StowerError("it takes one value" if entry else "it takes names with values")
        if not entry.isprintable() or "=" in entry:
            raise StowerError("a name holds '=' or a control character")
        if kind := fields[name].metadata.get("kind"):
            owner, inner = _split_named(kind, entry)
            entry = f"{parse_name(owner)}.{_check((kind,), inner, text, '')[0]}"
        else:
            fields[name].metadata["parse"](text)
    except StowerError as error:
        raise StowerError(f"{place}: {key.strip()}: {error}" if place else str(error)) from None
    return f"{name}{dot}{entry}", text


def _split_named(kind: type, entry: str) -> tuple[str, str]:
    """Into a name, which may have dots as "m5.large" does, and one of its settings."""
    parts, fields = entry.split("."), _fields(kind)
    for at in range(1, len(parts)):
        word = parts[at].lower().replace("-", "_")
        if word in fields or (f"{word}s" in fields and at + 1 < len(parts)):
            return ".".join(parts[:at]), ".".join(parts[at:])
    if len(parts) == 1:
        raise StowerError(f"it takes a table of {', '.join(fields)}")
    raise unknown("setting", parts[-1], fields)


def build(kind: type[Settings], given: Given) -> Settings:
    fields, values = _fields(kind), dict[str, Any]()
    tables: dict[tuple[str, str], Given] = {}
    for key, text in given.items():
        name, _, entry = key.partition(".")
        if name in fields and "kind" in fields[name].metadata:
            owner, inner = _split_named(fields[name].metadata["kind"], entry)
            tables.setdefault((name, owner), {})[inner] = text
        elif name in fields:
            value = fields[name].metadata["parse"](text)
            values[name] = {**values.get(name, {}), entry: value} if entry else value
    for (name, owner), table in tables.items():
        try:
            values.setdefault(name, {})[owner] = build(fields[name].metadata["kind"], table)
        except StowerError as error:
            raise StowerError(f"{name}.{owner}: {error}") from None
    return kind(**values)


def build_pool(given: Given) -> PoolSettings:
    """For a real cluster, where it has both a provider and types, or is not given at all."""
    pool = build(PoolSettings, given)
    if given and not (pool.provider and pool.types):
        raise StowerError("[pool] needs a provider, and a type such as [pool.types.small]")
    return pool


def for_bought_nodes(executor: Given) -> Given:
    """Those of the executors' settings that a type does not give."""
    shared = {*_fields(ExecutorSettings), "engine", "report_interval"}
    return {key: text for key, text in executor.items() if key in shared}


def as_flags(section: str, given: Given) -> list[str]:
    fields = _fields(*SECTIONS[section])
    parts = ((*key.partition("."), text) for key, text in given.items())
    return [
        f"{_flag(fields[n])}={f'{entry}=' if dot else ''}{text}" for n, dot, entry, text in parts
    ]


def add_options(
    parser: argparse.ArgumentParser, *kinds: type, without: str = "", only: Collection[str] = ()
) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="a TOML file of settings")
    for name, field in _fields(*kinds).items():
        if name != without and (name in only or not only):
            shape: dict[str, Any] = {"metavar": "NAME=VALUE" if _is_table(field) else "VALUE"}
            if field.type is bool:  # Given as --flag=false, it has a value all the same.
                shape |= {"nargs": "?", "const": "true"}
            meaning = field.metadata["meaning"]
            parser.add_argument(_flag(field), dest=name, action="append", help=meaning, **shape)


class Config:
    def __init__(self, args: argparse.Namespace, folder: Path | None = None) -> None:
        """The folder's own file has the lowest rank."""
        self._args = args
        self._file: dict[str, Given] = {section: {} for section in SECTIONS}
        self.nodes: list[Given] = []
        if folder is not None and os.path.exists(folder / CONFIG_FILE):
            self._read(folder / CONFIG_FILE)
        if path := args.config or os.environ.get("STOWER_CONFIG"):
            self._read(Path(path))

    def given(self, section: str) -> Given:
        return self._file[section] | dict(self._variables(section)) | dict(self._flags(section))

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
        for title, value in document.items():
            section = title.lower()
            if section == "version":
                if str(value) != str(FORMAT):
                    raise StowerError(f"{path}: version: this Stower reads {FORMAT}, not {value!r}")
            elif section == "node":
                for number, table in enumerate(value if isinstance(value, list) else [value], 1):
                    place = f"{path}: [[node]] {number}"
                    self.nodes += _nodes(_pairs(table, place), place)
            elif section in SECTIONS:
                place = f"{path}: [{title}]"
                checked = (_check(SECTIONS[section], *pair, place) for pair in _pairs(value, place))
                self._file[section] |= _once(checked, place)
            elif section.replace("-", "_") in _fields(ClusterSettings):
                pairs = _pairs({title: value}, str(path))
                self._file["cluster"] |= (_check((ClusterSettings,), *p, str(path)) for p in pairs)
            else:
                raise StowerError(f"{path}: {_misplaced(title)}")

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
                field = _fields(*kinds).get(name)
                texts = re.split("[,;]", text) if field and _is_table(field) else [text]
                yield from _values(kinds, name, texts, variable)

    def _flags(self, section: str) -> Iterator[tuple[str, str]]:
        for name, field in _fields(*SECTIONS[section]).items():
            texts = getattr(self._args, name, None) or []
            if texts and isinstance(field.default, frozenset | tuple):
                texts = [",".join(texts)]
            yield from _values(SECTIONS[section], name, texts, _flag(field))


def _is_link(name: str, text: str) -> bool:
    """Whether Kubernetes or Docker has set this variable, for a service such as `stower-master`.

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
    field = _fields(*kinds).get(name)
    for text in texts:
        if field is not None and _is_table(field):
            entry, _, value = text.partition("=")
            yield _check(kinds, f"{name}.{entry.strip()}", value, place)
        else:
            yield _check(kinds, name, text, place)


def _misplaced(key: str) -> str:
    for section, kinds in SECTIONS.items():
        if key.lower().replace("-", "_") in _fields(*kinds):
            return f"{key} belongs under [{section}]"
    return str(unknown("table", key, [*SECTIONS, "node", "version", *_fields(ClusterSettings)]))


def _pairs(table: object, place: str, prefix: str = "") -> Iterator[tuple[str, str]]:
    if not isinstance(table, Mapping):
        raise StowerError(f"{place}: it must be a table of settings")
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _pairs(value, place, f"{prefix}{key}.")
        elif isinstance(value, list):
            yield prefix + key, ",".join(map(str, value))
        else:
            yield prefix + key, str(value).lower() if isinstance(value, bool) else str(value)


def _once(pairs: Iterator[tuple[str, str]], place: str) -> Given:
    given: Given = {}
    for key, text in pairs:
        if key in given:
            raise StowerError(f"{place}: {key} is given twice")
        given[key] = text
    return given


def set_in_file(path: Path, values: Mapping[str, object]) -> None:
    """Set some of the cluster's settings, and keep all else as it was written."""
    import tomlkit  # Slow to import, and only for writing.

    document = tomlkit.document().add("version", tomlkit.item(FORMAT))
    if path.exists():
        with open_text(path) as file:
            try:
                document = tomlkit.parse(file.read())
            except ValueError as error:
                raise StowerError(f"{path}: {error}") from None
    table: Any = next((v for k, v in document.items() if k.lower() == "cluster"), document)
    for name, value in values.items():
        spelt = next((key for key in table if key.lower().replace("-", "_") == name), name)
        table[spelt] = int(value) if isinstance(value, str) and value.isdecimal() else value
    write_private(path, tomlkit.dumps(document).encode())


def parse_spec(spec: str) -> list[Given]:
    """The nodes that one --node SPEC stands for."""
    place = f"--node {spec[:200]}"
    parts = [part.partition("=") for part in re.split("[,;]", spec) if part.strip()]
    for key, equals, _ in parts:
        if not equals:
            raise StowerError(f"{place}: {key.strip()!r} is not KEY=VALUE")
    return _nodes(((key, text.strip()) for key, _, text in parts), place)


def _nodes(pairs: Iterator[tuple[str, str]], place: str) -> list[Given]:
    given = _once(
        (
            ("count", text)
            if key.strip().lower() == "count"
            else _check((NodeSettings,), key, text, place, "count")
            for key, text in pairs
        ),
        place,
    )
    try:
        count = parse_int(given.pop("count", "1"), 1, MOST_LOCAL_NODES)
    except StowerError as error:
        raise StowerError(f"{place}: count: {error}") from None
    if count == 1 or "name" not in given:
        return [dict(given) for _ in range(count)]
    return [given | {"name": f"{given['name']}-{number}"} for number in range(1, count + 1)]
