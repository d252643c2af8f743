"""The Docker runtime."""

import re
from collections.abc import AsyncIterator, Callable
from typing import Any

from stower.common.docker import labels
from stower.common.docker.frames import STDERR, frame
from stower.common.docker.images import full_name, is_image_id, split_name
from stower.common.docker.names import PRIVATE_IMAGES, image_owner
from stower.common.http.exchange import (
    Body,
    HttpError,
    Request,
    Response,
    chunks,
    fetch,
    json_line,
    read_all,
    read_version,
)
from stower.common.http.router import Router
from stower.common.model.protocol import GPUS, NETWORK, VOLUME, Fault, Node, Shared, Task
from stower.common.model.values import Payload
from stower.common.runtime.waiting import Reactor
from stower.executor.core.events import ContainerVanished, Prepare, Progressed
from stower.executor.gpus import NodeGpus
from stower.executor.runtimes import LaunchError, Report
from stower.executor.runtimes.docker import inspection
from stower.executor.runtimes.docker.config import engine_config, split_endpoints
from stower.executor.runtimes.docker.engine import Engine
from stower.executor.runtimes.docker.pulls import Pulls
from stower.executor.runtimes.docker.watcher import Watcher

# Docker and Podman word this error differently.
_NO_IMAGE = re.compile(r"no such image|image not known", re.IGNORECASE)


class DockerRuntime:
    def __init__(
        self,
        reactor: Reactor,
        address: str,
        node: Node,
        gpus: NodeGpus,
        report: Report,
        *,
        count_outside: bool,
        stall_seconds: float,
    ) -> None:
        self._node = node
        self._gpus = gpus
        self._report = report
        self._engine = Engine(reactor, address)
        self._watcher = Watcher(reactor, self._engine, node, gpus, count_outside, report)
        self._pulls = Pulls(reactor, self._engine, stall_seconds)
        self._routes = Router(
            {
                **{
                    f"{m} /containers/{{}}": self._about_container
                    for m in ("GET", "HEAD", "POST", "PUT")
                },
                "GET /images/json": self._watcher.inventory.images.serve_list,
                "POST /commit": self._commit,
                "POST /images/create": self._create_image,
                "POST /networks/create": self._create_network,
            },
            otherwise=self._engine.request,
        )

    async def watch(self) -> None:
        await self._watcher.watch()

    async def relist(self, containers: tuple[str, ...]) -> None:
        await self._watcher.relist(containers)

    async def inspect(self, container: str) -> None:
        if (engine_id := self._watcher.id_of(container)) is None:
            self._report(ContainerVanished(container))
        else:
            await self._watcher.inspect(engine_id)

    async def report_inventory(self) -> None:
        await self._watcher.inventory.report_all()

    async def remove_volume(self, name: str) -> None:
        await self._watcher.inventory.remove_volume(name)

    async def prepare(self, order: Prepare, made: Callable[[str], None]) -> None:
        task, capabilities = order.task, self._engine.capabilities
        if task.claim.devices and GPUS in capabilities.lacks:
            raise LaunchError(f"the engine of {self._node.name} cannot give a container GPUs")
        config = engine_config(order, self._node, self._gpus, capabilities)
        later = split_endpoints(config, task.alias)
        # Pull first, so that a pull that fails leaves no volume on this node.
        if any(each.kind == VOLUME for each in task.shared) and not await self._has_image(task):
            await self._pull(task)
        for shared in task.shared:
            if await self._watcher.inventory.provide(shared) and shared.kind == VOLUME:
                made(shared.name)
        try:
            await self._create(order, config)
        except HttpError as error:
            if error.status == 404 and _NO_IMAGE.search(str(error)):
                if is_image_id(task.image) and await self._has_image(task):
                    raise  # The engine means some other image that the request names.
                await self._pull(task)
            elif error.status == 409 and await self._is_leftover(order.container):
                await self._engine.call("DELETE", f"/containers/{order.container}", v=1)
            else:
                raise
            await self._create(order, config)
        for network, endpoint in later.items():
            body = {"Container": order.container, "EndpointConfig": endpoint}
            await self._call_for(task, Request.of("POST", f"/networks/{network}/connect", body))

    async def _has_image(self, task: Task) -> bool:
        return bool(await self._engine.call_unless(404, "GET", f"/images/{task.image}/json"))

    async def _create(self, order: Prepare, config: dict[str, Any]) -> None:
        request = Request.of("POST", "/containers/create", config, name=order.container)
        if order.task.platform:
            request.query["platform"] = [order.task.platform]
        self._watcher.creating.add(order.container)
        try:
            created = await self._call_for(order.task, request)
        finally:
            self._watcher.creating.discard(order.container)
        warnings = tuple(created.get("Warnings") or ())
        self._watcher.created(order.container, created["Id"], warnings)
        if warnings:
            self._engine.capabilities.note_warnings(warnings)
            self._report(self._engine.capabilities.as_event())

    async def _call_for(self, task: Task, request: Request) -> Any:
        request.version = read_version(task.api_version) if task.api_version else None
        return await fetch(self._engine.request, request)

    async def _is_leftover(self, name: str) -> bool:
        """Whether the name is held by a container that we created and never started."""
        found = await self._engine.call_unless(404, "GET", f"/containers/{name}/json")
        return bool(
            found
            and inspection.labels(found).get(labels.INSTANCE) == self._node.instance
            and found["State"]["Status"] == "created"
        )

    async def _pull(self, task: Task) -> None:
        if is_image_id(task.image):
            await self.report_inventory()  # The framework must learn that the image is gone.
            raise LaunchError(f"its image is no longer on {self._node.name}", Fault.NODE)
        if task.image.startswith(PRIVATE_IMAGES):  # No registry has this name.
            raise LaunchError(f"No such image: {image_owner(task.image)[1]}", Fault.IMAGE)
        request = Request.of("POST", "/images/create", fromImage=full_name(task.image))
        if task.platform:
            request.query["platform"] = [task.platform]
        if task.registry_auth.data:
            request.headers["x-registry-auth"] = task.registry_auth.data.decode("latin-1")
        self._report(Progressed(task.id))
        try:
            with request.scope:
                async for message in await self._pulls.join(request):
                    if "error" in message:
                        raise HttpError(500, message["error"])
                    self._report(Progressed(task.id))
        except HttpError as error:
            raise LaunchError(f"cannot pull {task.image}: {error}", Fault.IMAGE) from None
        if task.tag:
            repository, version = split_name(task.tag)
            await self._engine.call(
                "POST", f"/images/{task.image}/tag", repo=repository, tag=version[1:]
            )
        self._report(Progressed(task.id, pulling=False))

    async def start(self, container: str) -> None:
        await self._engine.call("POST", f"/containers/{self._id(container)}/start")

    async def signal(self, container: str, signal: int) -> None:
        path = f"/containers/{self._id(container)}/kill"
        name = signal or self._watcher.stop_signal(container)
        # Status 409 means that the container has already ended.
        await self._engine.call_unless(409, "POST", path, signal=name)

    async def delete(self, container: str, volumes: bool) -> None:
        engine_id = self._watcher.id_of(container)
        if engine_id is None and await self._is_leftover(container):
            # The create was cancelled before its answer came, so the id is not known.
            engine_id = container
        if engine_id is not None:
            path = f"/containers/{engine_id}"
            await self._engine.call_unless(404, "DELETE", path, force=1, v=int(volumes))
            self._watcher.gone(engine_id)
        self._report(ContainerVanished(container))

    async def serve(self, request: Request) -> Response:
        return await self._routes(request)

    async def _about_container(self, request: Request, path: str) -> Response:
        container, _, action = path.partition("/")
        engine_id = self._id(container)
        request.path = f"/containers/{engine_id}/{action}"
        if action.startswith("exec/"):
            found = await self._engine.call("GET", f"/exec/{action.split('/')[1]}/json")
            if found["ContainerID"] != engine_id:
                raise HttpError(404, "No such exec instance")
            request.path = f"/{action}"
        try:
            response = await (await self._engine.request(request)).checked()
        except HttpError as error:  # The engine's id means nothing to the caller.
            raise HttpError(error.status, str(error).replace(engine_id, container)) from None
        if action.endswith(("attach", "/start")):
            response.body = self._unless_engine_died(response.body)
        if action == "attach" and request.flag("stderr"):
            response.body = await self._with_warnings(container, response.body)
        return response

    async def _with_warnings(self, container: str, output: Body) -> Body:
        """Put the engine's warnings before the output of a container's first run.

        With a plain engine the client prints them at `create`. Stower answers a create long before
        any engine sees the container.
        """
        if not (warnings := self._watcher.warnings_of(container)):
            return output
        found = await self._engine.call("GET", f"/containers/{self._id(container)}/json")
        if found["State"]["Status"] != "created":
            return output
        text = "".join(f"WARNING: {warning}\n" for warning in warnings).encode()
        first = text.replace(b"\n", b"\r\n") if found["Config"]["Tty"] else frame(STDERR, text)

        async def joined() -> AsyncIterator[bytes]:
            yield first
            async for chunk in chunks(output):
                yield chunk

        return joined()

    async def _unless_engine_died(self, output: Body) -> AsyncIterator[bytes]:
        """Pass on a raw stream, and then ping: an engine's death looks like the stream's end."""
        async for chunk in chunks(output):
            yield chunk
        await self._engine.call("HEAD", "/_ping")

    async def _commit(self, request: Request) -> Response:
        # An image inherits its container's labels. Stower's cannot be removed, only emptied.
        blank = [f'LABEL {label}=""' for label in labels.ON_CONTAINERS]
        request.query["changes"] = [*request.query.get("changes", ()), *blank]
        request.query["container"] = [self._id(request.text("container"))]
        return await self._engine.request(request)

    async def _create_image(self, request: Request) -> Response:
        if not request.text("fromImage"):
            return await self._engine.request(request)
        lines = (json_line(message) async for message in await self._pulls.join(request))
        return Response(200, lines, {"content-type": "application/json"})

    async def _create_network(self, request: Request) -> Response:
        name = (await request.json())["Name"]
        await self._watcher.inventory.provide(
            Shared(NETWORK, name, Payload(await read_all(request.body)))
        )
        return Response(201)

    def _id(self, container: str) -> str:
        if (engine_id := self._watcher.id_of(container)) is None:
            raise HttpError(404, f"No such container on {self._node.name}: {container}")
        return engine_id
