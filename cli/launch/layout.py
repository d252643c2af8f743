"""Which processes make up a local cluster, and with which arguments."""

import argparse
import itertools
import json
import os
from pathlib import Path

from stower.cli.base import config
from stower.cli.launch import monitoring
from stower.cli.launch.supervisor import Child
from stower.common.config.parsers import SQLITE
from stower.common.config.paths import usual_engines
from stower.common.config.settings import ClusterSettings, FrameworkSettings
from stower.common.errors import StowerError
from stower.common.model.resources import WHOLE
from stower.common.stores import missing
from stower.common.text.units import parse_milli

FORMAT = 1
# No node may have these names, since all pid files are in one folder.
_TAKEN_NAMES = ("master", "framework", "up")


class Layout:
    """Checks the arguments when it is built, before any folder or process is created."""

    def __init__(self, args: argparse.Namespace, folder: Path | None) -> None:
        settings = config.Config(args, folder)
        self._given = {section: settings.given(section) for section in config.SECTIONS}
        settings.check_driver("native")
        settings.checked(FrameworkSettings, "framework")
        # The framework reads the files itself, since flags would override what a reload finds.
        self._config = []
        if settings.can_be_read_again:
            self._given["framework"] = settings.overrides("framework")
            self._config = [f"--config={settings.further_file}"] if settings.further_file else []
        self._pool = config.build_pool(self._given["pool"])
        self._record = [f"--record={args.record.absolute()}"] if args.record else []
        self._monitor = monitoring.monitor_flags(args)
        self._log_format = args.log_format
        specs = [node for spec in args.node for node in config.parse_spec(spec)]
        self._nodes = _named(specs or settings.nodes)

    def children(self, folder: Path) -> list[Child]:
        """Return the processes to run.

        If no nodes were given, the folder's nodes from last time are used. If there are none
        either, this machine is the only node, unless the cluster has a pool.
        """
        nodes = self._nodes or saved_nodes(folder) or self._default_nodes()
        defaults = {"allow_host": "true"} | self._given["executor"]
        if len(nodes) > 1:  # Left to detect GPUs, every node would offer the same cards.
            nodes = [
                node if "gpu_devices" in node else {"gpus": defaults.get("gpus", "0")} | node
                for node in nodes
            ]
        children = [
            _child("master", "master", folder, self._given["master"]),
            _child(
                "framework",
                "framework",
                folder,
                self._given["framework"],
                *self._config,
                *self._record,
                *self._monitor,
                *config.as_flags("pool", self._given["pool"]),
            ),
            *executors(folder, [defaults | node for node in nodes]),
        ]
        # Cluster settings go in the environment: `store` may hold a password, and anyone can read
        # flags.
        cluster = {f"STOWER_CLUSTER_{k.upper()}": v for k, v in self._given["cluster"].items()}
        for child in children:
            child.env = cluster | {"STOWER_LOG_FORMAT": self._log_format}
        allow = (
            {"allow_host": defaults["allow_host"]} if self._pool.provider.lower() == "local" else {}
        )
        for key, text in (allow | config.for_bought_nodes(self._given["executor"])).items():
            children[1].env[f"STOWER_EXECUTOR_{key.upper()}"] = text
        return children

    def _default_nodes(self) -> list[config.Given]:
        return [] if self._pool.types else _named([{}])

    def check_databases(self, folder: Path) -> None:
        """Raise if a database is lost. A daemon would notice only after the others had started."""
        if config.build(ClusterSettings, self._given["cluster"]).store == SQLITE:
            for role in ("framework", "master"):
                missing.check_sqlite(folder / f"{role}.db")

    def dropped(self, folder: Path) -> list[str]:
        """Return the nodes that the folder had last time and that are now left out."""
        kept = {node["name"] for node in self._nodes}
        return [node["name"] for node in saved_nodes(folder) if kept and node["name"] not in kept]

    def save(self, folder: Path) -> None:
        if self._nodes or not saved_nodes(folder):
            draft = folder / "nodes.draft"
            draft.write_text(
                json.dumps({"format": FORMAT, "nodes": self._nodes or self._default_nodes()})
            )
            draft.replace(folder / "nodes.json")


def saved_nodes(folder: Path) -> list[config.Given]:
    path = folder / "nodes.json"
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] != FORMAT:
            raise ValueError(f"it has format {saved['format']} and this Stower reads {FORMAT}")
        return [dict(node) for node in saved["nodes"]]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StowerError(f"cannot use {path}: {error}") from None


def executors(folder: Path, nodes: list[config.Given]) -> list[Child]:
    children = []
    engines = set[str]()
    gpus_given = 0
    for node in nodes:
        engine = _engine_identity(node.get("engine", "auto"))
        shared = ["--shares-engine"] if engine in engines else []
        if "gpu_devices" not in node and (gpus := parse_milli(node.get("gpus", "0")) // WHOLE):
            shared.append(f"--skip-gpus={gpus_given}")
            gpus_given += gpus
        children.append(_child(node["name"], "executor", folder, node, *shared))
        engines.add(engine)
    return children


def _engine_identity(address: str) -> str:
    """Return a string that is equal for two addresses of the same engine."""
    if address.lower() == "auto":
        paths = (each.removeprefix("unix://") for each in usual_engines())
        address = next(filter(os.path.exists, paths), "none")
    return os.path.realpath(address.removeprefix("unix://"))


def _child(name: str, role: str, folder: Path, given: config.Given, *extra: str) -> Child:
    return Child(name, [role, f"--dir={folder}", *config.as_flags(role, given), *extra])


def _named(nodes: list[config.Given]) -> list[config.Given]:
    if len(nodes) > config.MOST_LOCAL_NODES:
        raise StowerError(f"a local cluster has at most {config.MOST_LOCAL_NODES} nodes")
    names = [node["name"].strip() for node in nodes if "name" in node]
    for name in names:
        if names.count(name) > 1 or name in _TAKEN_NAMES:
            raise StowerError(f"name: {name!r} is taken; give each node a name of its own")
    free = (name for n in itertools.count(1) if (name := f"node-{n}") not in names)
    return [
        node | {"name": node["name"].strip() if "name" in node else next(free)} for node in nodes
    ]
