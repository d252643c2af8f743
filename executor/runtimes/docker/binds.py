"""Containers with shared data: what has to happen around the engine's calls for them.

`shared_data/stage.py` says how the engine comes by the data. Every method may be called for any
container, and changes nothing for one without shared data.
"""

import contextlib
import json
import logging
import os
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from twisted.internet.defer import DeferredLock

from stower.common.docker import labels
from stower.common.docker.container_paths import absolute
from stower.common.docker.shared_data import bind_at
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Request, Response
from stower.common.model.protocol import Account, Fault, Node
from stower.common.runtime.waiting import Reactor, in_new_thread, spawn, to_the_end
from stower.executor.core.events import PathsObserved, Prepare
from stower.executor.runtimes import LaunchError, Report
from stower.executor.runtimes.docker import account_files, bind_config
from stower.executor.runtimes.docker.bind_config import BindRecord
from stower.executor.runtimes.docker.container_files import ContainerFiles
from stower.executor.runtimes.docker.engine import Engine
from stower.executor.runtimes.docker.watcher import Watcher
from stower.executor.runtimes.shared_data import copying, kernel, stage
from stower.executor.runtimes.shared_data.archives import View
from stower.executor.runtimes.shared_data.walking import kept, open_source

log = logging.getLogger(__name__)

Json = dict[str, Any]


@dataclass(eq=False)
class _Turns:
    """The two locks of one container."""

    use: DeferredLock = field(default_factory=DeferredLock)
    # A thread cannot be cancelled, so this keeps the changes in order after their caller has gone.
    change: DeferredLock = field(default_factory=DeferredLock)


class Binds:
    def __init__(
        self,
        reactor: Reactor,
        engine: Engine,
        watcher: Watcher,
        node: Node,
        bind_dir: str,
        report: Report,
    ) -> None:
        self._reactor = reactor
        self._engine = engine
        self._watcher = watcher
        self._node = node
        self._report = report
        self._folder = f"{absolute(bind_dir)}/{node.instance}"
        self._turns: WeakValueDictionary[str, _Turns] = WeakValueDictionary()
        self._starting: set[str] = set()
        self._clear_leftovers()

    def _clear_leftovers(self) -> None:
        try:
            for name in os.listdir(self._folder) if kernel.can_mount() else ():
                stage.clear(f"{self._folder}/{name}")
        except FileNotFoundError:
            pass
        except OSError as error:
            log.warning("cannot clear %s: %s", self._folder, error)

    # Creating.

    async def configured(self, order: Prepare, config: Json) -> Json:
        """Check a task's paths, and return the config for the engine."""
        if (data := order.task.shared_data) is None:
            return config
        bind_config.check_form(data)
        if not self._engine.capabilities.mounts_data:
            raise LaunchError(f"{self._node.name} cannot mount shared data", Fault.NODE)
        with self._missing_reported():
            files = await in_new_thread(self._reactor, lambda: stage.find_files(data))
        record = BindRecord(order.container, data, f"{self._folder}/{order.container}", files)
        return bind_config.with_binds(config, record, secrets.token_hex(8))

    def record_of(self, container: str) -> BindRecord | None:
        return self._watcher.bound.get(container)

    @contextlib.asynccontextmanager
    async def hidden(self, record: BindRecord | None) -> AsyncIterator[None]:
        """In here the engine can mount the container, and finds its shared data empty."""
        if record is None:
            yield
            return
        turns = self._turns.setdefault(record.container, _Turns())
        async with turns.use:
            try:
                await self._change(
                    turns, lambda: stage.put_placeholders(record.folder, record.data, record.files)
                )
                yield
            finally:
                spawn(self._change(turns, lambda: stage.clear(record.folder)))

    async def _change(self, turns: _Turns, work: Callable[[], None]) -> None:
        async def in_order() -> None:
            async with turns.change:
                await in_new_thread(self._reactor, work)

        try:
            await to_the_end(in_order())
        except OSError as error:
            raise LaunchError(f"cannot mount in {self._folder}: {error}", Fault.NODE) from None

    async def install_account(self, container: str) -> None:
        """Call this on a new container. The engine must write nothing in it afterwards."""
        if (record := self.record_of(container)) is None:
            return
        data, account, files = record.data, record.data.account, self._files(container)
        found = await self._inspect(container)
        bind_config.checked_targets(found, data)
        names = await in_new_thread(self._reactor, lambda: account_files.group_names(account))
        home = account_files.home_of(data)
        async with self.hidden(record):
            top = await files.header("/")
            if top is None or top.uid or top.mode & 0o022:
                raise LaunchError(
                    "with shared data, only root may be able to write to an image's /"
                )
            if found["HostConfig"]["ReadonlyRootfs"]:
                await self._prepare_read_only(files, account, bind_config.volumes_of(found))
                return
            own = {} if bind_at(data.binds, home) else {home: 0o755}
            for volume in bind_config.volumes_of(found):  # A new volume is root's.
                header = await files.header(volume["Destination"]) if volume["RW"] else None
                if header and header.isdir() and not header.uid:
                    own[absolute(volume["Destination"])] = header.mode
                else:
                    own.pop(absolute(volume["Destination"]), None)
            passwd = account_files.passwd_file(await files.text("/etc/passwd"), account, home)
            group = account_files.group_file(
                await files.text("/etc/group"),
                account,
                names,
                found["HostConfig"]["GroupAdd"] or (),
            )
            now = self._reactor.seconds()
            await files.unpack(account_files.archive_of(passwd, group, own, account, now))

    async def _prepare_read_only(
        self, files: ContainerFiles, account: Account, volumes: list[Json]
    ) -> None:
        """An engine writes nothing into such a container, not even the owner of a volume's top."""
        if link := await files.first_link(["/etc/group"]):
            raise LaunchError(f"with shared data and --read-only, {link} cannot be a link")
        account_files.check_group_file(await files.text("/etc/group"), account)
        tops = [each["Source"] for each in volumes if each["RW"] and each["Driver"] == "local"]
        await in_new_thread(self._reactor, lambda: account_files.take_from_root(tops, account))

    # Starting.

    @contextlib.asynccontextmanager
    async def starting(self, container: str) -> AsyncIterator[None]:
        """Start a container in here."""
        self._starting.add(container)
        try:
            record = self.record_of(container)
            found = await self._inspect(container) if self._watcher.bound else {}
            await self._check_volumes(found, record is not None)
            async with self.hidden(record):
                if record is not None:
                    await self._mount_data(record, found)
                yield
        finally:
            self._starting.discard(container)

    async def _mount_data(self, record: BindRecord, found: Json) -> None:
        targets = bind_config.checked_targets(found, record.data)
        with self._missing_reported():
            await self._check_paths(record, found["Config"]["WorkingDir"], targets)
            turns = self._turns[record.container]
            await self._change(turns, lambda: stage.put_data(record.folder, record.data))

    async def _check_paths(self, record: BindRecord, working_dir: str, targets: list[str]) -> None:
        """An engine makes and enters these paths as root, wherever a link in them leads."""
        path = absolute(working_dir)
        if bind_at(record.data.binds, path):
            await in_new_thread(self._reactor, lambda: stage.check_working_dir(record.data, path))
        else:
            targets = [*targets, path]
        if link := await self._files(record.container).first_link(targets):
            raise StowerError(
                f"{link} is a link in the container; with shared data, name the real path of "
                "each mount and of the working directory"
            )

    async def _check_volumes(self, found: Json, has_data: bool) -> None:
        """Through a socket in a volume, a process could hand an open folder to one that is root."""
        if not (volumes := [each["Name"] for each in bind_config.volumes_of(found)]):
            return
        starting, filters = set(self._starting), json.dumps({"volume": volumes})
        for other in await self._engine.call("GET", "/containers/json", all=1, filters=filters):
            theirs = other.get("Labels") or {}
            is_active = other["State"] not in ("created", "exited", "dead")
            if not (is_active or theirs.get(labels.CONTAINER) in starting):
                continue
            if has_data != (bind_config.record_in(theirs) is not None):
                raise LaunchError(
                    "a container with shared data and one without cannot use a volume at the same "
                    f"time, and {other['Names'][0][1:]} has one of its volumes"
                )

    @contextlib.contextmanager
    def _missing_reported(self) -> Iterator[None]:
        try:
            yield
        except stage.MissingPathError as error:
            self._report(PathsObserved(missing=(error.path,), by_launch=True))
            raise LaunchError(
                f"{self._node.name} lacks the path {error.path}", Fault.PATH
            ) from None

    # Requests.

    async def check_exec(self, container: str, request: Request) -> None:
        if (record := self.record_of(container)) is None:
            return
        asked = (await request.json()).get("WorkingDir")
        working_dir = asked or (await self._inspect(container))["Config"]["WorkingDir"]
        async with self.hidden(record):
            await self._check_paths(record, working_dir, [])

    async def serve_archive(self, container: str, request: Request) -> Response:
        """The engine reads what is outside the shared data. All else is done as the user."""
        record, path = self.record_of(container), request.text("path")
        bind = bind_at(record.data.binds, path) if record else None
        if record is None or (bind is None and request.method != "PUT"):
            async with self.hidden(record):
                return await self._engine.request(request)
        serve = copying.write if request.method == "PUT" else copying.read
        account = record.data.account
        if (root := await self._root_of(container)) is not None:
            return await serve(self._reactor, request, account, root)
        if bind is None:
            raise HttpError(
                409,
                "while a container with shared data does not run, only that data can be written",
            )
        if bind.read_only and request.method == "PUT":
            raise HttpError(403, f"{bind.target} is read-only")
        return await serve(
            self._reactor,
            request,
            account,
            lambda scope: View(kept(scope, open_source(bind)), bind.target),
        )

    async def _root_of(self, container: str) -> copying.OpenView | None:
        """Return the way to all the files of a running container."""
        if not (pid := (await self._inspect(container))["State"]["Pid"]):
            return None
        try:
            root = _Descriptor(os.open(f"/proc/{pid}/root", os.O_PATH))
            with open(f"/proc/{pid}/cgroup") as groups:
                is_theirs = self._watcher.existing_id(container) in groups.read()
        except OSError:
            return None
        # Its process may have ended, and its number have gone to another.
        return (lambda _: View(root.number, "/")) if is_theirs else None

    def _files(self, container: str) -> ContainerFiles:
        return ContainerFiles(self._engine, self._watcher.existing_id(container))

    async def _inspect(self, container: str) -> Json:
        engine_id = self._watcher.existing_id(container)
        found: Json = await self._engine.call("GET", f"/containers/{engine_id}/json")
        return found


class _Descriptor:
    """An open file that is closed once neither a request nor its thread refers to it."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self) -> None:
        os.close(self.number)
