"""Volumes for host processes: each is a folder, which a process finds by a link and a variable."""

import posixpath
import re
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from stower.common.docker.labels import OWNER
from stower.common.docker.mounts import Mount
from stower.common.docker.names import given_name
from stower.common.docker.times import show_time
from stower.common.http.exchange import HttpError
from stower.common.model.protocol import HOST, VOLUME, Holding, Shared
from stower.common.model.values import Payload
from stower.common.runtime.waiting import Reactor, in_thread
from stower.executor.core.events import InventoryListed
from stower.executor.runtimes import LaunchError, Report, missing_volume

FORMAT = 1


class Volumes:
    def __init__(self, reactor: Reactor, root: Path, report: Report) -> None:
        self._reactor = reactor
        self._root = root
        self._report = report
        root.mkdir(exist_ok=True)

    def report_inventory(self) -> None:
        folders = (each.parent for each in self._root.glob("[!.]*/data"))
        holdings = {
            each.name: Holding(details=Payload(msgspec.json.encode(self._view(each))), own=True)
            for each in folders
        }
        self._report(InventoryListed(HOST, VOLUME, holdings))

    def _view(self, folder: Path) -> dict[str, Any]:
        """Describe a volume as an engine would. It is listed even if volume.json is damaged."""
        try:
            saved = msgspec.json.decode((folder / "volume.json").read_bytes(), type=dict[str, Any])
        except (OSError, ValueError):
            saved = {}
        return {
            "CreatedAt": saved.get("created_at", ""),
            "Driver": HOST,
            "Labels": saved.get("labels"),
            "Mountpoint": str(folder / "data"),
            "Name": folder.name,
            "Options": None,
            "Scope": "local",
        }

    def provide(self, volume: Shared) -> bool:
        """Create a volume unless it exists. Return whether it was created."""
        if volume.kind != VOLUME or not re.fullmatch(r"\w[\w.-]{0,254}", volume.name, re.ASCII):
            raise LaunchError(f"the image 'host' cannot have the {volume.kind} {volume.name!r}")
        try:
            labels = msgspec.json.decode(volume.config.data, type=_Config).Labels or {}
        except ValueError as error:
            raise LaunchError(f"the config of volume {volume.name} is malformed: {error}") from None
        folder = self._root / volume.name
        if (new := not (folder / "data").exists()) and volume.used:
            self.report_inventory()
            raise missing_volume(volume.name)
        if new:
            folder.mkdir(exist_ok=True)
            now = show_time(self._reactor.seconds())[:19] + "Z"
            saved = {"format": FORMAT, "created_at": now, "labels": labels}
            (folder / "volume.json").write_bytes(msgspec.json.encode(saved))
            (folder / "data").mkdir()
            self.report_inventory()
        elif labels.get(OWNER) not in (None, (self._view(folder)["Labels"] or {}).get(OWNER)):
            raise LaunchError(f"the volume name {volume.name} is in use by another user")
        return new

    def variables(self, volumes: Iterable[Shared]) -> dict[str, str]:
        """Name each variable as the volume's user has named the volume."""
        variables = {}
        for each in volumes:
            owner = (self._view(self._root / each.name)["Labels"] or {}).get(OWNER, "")
            name = re.sub("[^A-Z0-9]", "_", (each.alias or given_name(owner, each.name)).upper())
            variables[f"STOWER_VOLUME_{name}"] = str(self._root / each.name / "data")
        return variables

    def link(self, mounts: Iterable[Mount], volumes: Iterable[Shared], scratch: Path) -> None:
        """Link each volume at its mount path, taken from the scratch folder instead of the root."""
        provided = {each.name for each in volumes}
        places = [(scratch / posixpath.normpath(f"/{m.target}").lstrip("/"), m) for m in mounts]
        for place, mount in places:
            if mount.name not in provided:
                raise LaunchError(f"the task does not provide its volume {mount.name[:80]!r}")
            if place == scratch or sum(place.is_relative_to(other) for other, _ in places) > 1:
                raise LaunchError(
                    f"the image 'host' cannot have a volume at {mount.target[:80]!r}: "
                    "that is the root, or within another volume"
                )
        for place, mount in places:
            place.parent.mkdir(parents=True, exist_ok=True)
            place.symlink_to(self._root / mount.name / "data")

    async def remove(self, name: str) -> None:
        """Remove a volume. A rename frees its name at once, however long its files take."""
        removed = self._root / f".removed-{secrets.token_hex(8)}"
        try:
            (self._root / name).rename(removed)
        except OSError as error:
            raise HttpError(500, f"remove {name}: {error.strerror}") from None
        self.report_inventory()
        await self.sweep()

    async def sweep(self) -> None:
        for removed in list(self._root.glob(".removed-*")):
            await in_thread(self._reactor, shutil.rmtree, removed, True)


class _Config(msgspec.Struct):
    Labels: dict[str, str] | None = None
