"""The Docker runtime."""

import re
from typing import Any

import msgspec

from stower.common.http.exchange import (
    HttpError,
    Request,
    Response,
    fetch,
    json_lines,
    read_version,
)
from stower.common.protocol import Fault, Node
from stower.common.waiting import Reactor
from stower.executor.core.events import Prepare, Progressed, Vanished
from stower.executor.runtimes import LaunchError, Report, read_config
from stower.executor.runtimes.docker import inspection
from stower.executor.runtimes.docker.engine import Engine
from stower.executor.runtimes.docker.watcher import Watcher

_CONTAINER_PATH = re.compile(r"/containers/([^/]+)(/.*)")


class DockerRuntime:
    def __init__(
        self, reactor: Reactor, address: str, node: Node, count_outside: bool, report: Report
    ) -> None:
        self._node = node
        self._report = report
        self._engine = Engine(reactor, address)
        self._watcher = Watcher(reactor, self._engine, node, count_outside, report)

    async def watch(self) -> None:
        await self._watcher.watch()

    async def survey(self, containers: tuple[str, ...]) -> None:
        await self._watcher.survey(containers)

    async def look(self, container: str) -> None:
        if (engine_id := self._watcher.id_of(container)) is None:
            self._report(Vanished(container))
        else:
            await self._watcher.look(engine_id)

    async def prepare(self, order: Prepare) -> None:
        try:
            await self._create(order)
        except HttpError as error:
            if error.status == 404 and "no such image" in str(error).lower():
                await self._pull(order)
            elif error.status == 409 and await self._is_leftover(order.container):
                await self._engine.call("DELETE", f"/containers/{order.container}", v=1)
            else:
                raise
            await self._create(order)

    async def _create(self, order: Prepare) -> None:
        name, version = order.container, order.task.api_version
        request = Request.of("POST", "/containers/create", self._engine_config(order), name=name)
        request.version = read_version(version) if version else None
        created = await fetch(self._engine.request, request)
        self._watcher.created(name, created["Id"])

    async def _is_leftover(self, name: str) -> bool:
        """Whether the name is held by a container that we created and never started."""
        found = await self._engine.call_unless(404, "GET", f"/containers/{name}/json")
        return bool(
            found
            and inspection.labels(found).get(inspection.INSTANCE) == self._node.instance
            and found["State"]["Status"] == "created"
        )

    def _engine_config(self, order: Prepare) -> dict[str, Any]:
        config = read_config(order.task)
        config["Image"] = order.task.image
        config["Labels"] = {
            **(config.get("Labels") or {}),
            inspection.NODE: self._node.name,
            inspection.INSTANCE: self._node.instance,
            inspection.FRAMEWORK: order.framework,
            inspection.CONTAINER: order.container,
        }
        # The engine would restart it without room, and remove it before its exit is read.
        host = {**(config.get("HostConfig") or {}), "RestartPolicy": {}, "AutoRemove": False}
        if devices := order.task.claim.devices:
            host["DeviceRequests"] = [_with_devices(host.get("DeviceRequests"), devices)]
        config["HostConfig"] = host
        return config

    async def _pull(self, order: Prepare) -> None:
        image = order.task.image
        tagged = "@" in image or ":" in image.rpartition("/")[2]
        request = Request.of("POST", "/images/create", fromImage=image + ":latest" * (not tagged))
        try:
            with request.scope:
                response = await (await self._engine.request(request)).checked()
                async for progress in json_lines(response.body):
                    if "error" in progress:
                        raise HttpError(500, progress["error"])
                    self._report(Progressed(order.task.id))
        except (HttpError, msgspec.DecodeError) as error:
            raise LaunchError(f"cannot pull {image}: {error}", Fault.IMAGE) from None

    async def start(self, container: str) -> None:
        await self._engine.call("POST", f"/containers/{self._id(container)}/start")

    async def signal(self, container: str, signal: int) -> None:
        path = f"/containers/{self._id(container)}/kill"
        name = signal or self._watcher.stop_signal(container)
        await self._engine.call_unless(409, "POST", path, signal=name)  # 409: it has ended.

    async def delete(self, container: str, volumes: bool) -> None:
        engine_id = self._watcher.id_of(container)
        if engine_id is None and await self._is_leftover(container):
            engine_id = container  # Its create was cancelled before the answer came.
        if engine_id is not None:
            path = f"/containers/{engine_id}"
            await self._engine.call_unless(404, "DELETE", path, force=1, v=int(volumes))
            self._watcher.gone(engine_id)
        self._report(Vanished(container))

    async def serve(self, request: Request) -> Response:
        if match := _CONTAINER_PATH.fullmatch(request.path):
            request.path = f"/containers/{self._id(match[1])}{match[2]}"
        return await self._engine.request(request)

    def _id(self, container: str) -> str:
        if (engine_id := self._watcher.id_of(container)) is None:
            raise HttpError(404, f"No such container on {self._node.name}: {container}")
        return engine_id


def _with_devices(requests: list[dict[str, Any]] | None, devices: tuple[int, ...]) -> object:
    """The user's request for GPUs, narrowed to those that were claimed."""
    request = requests[0] if requests else {"Capabilities": [["gpu"]]}
    return {**request, "Count": 0, "DeviceIDs": [str(device) for device in devices]}
