"""Answers frameworks' requests to an engine. Most are passed on to it unchanged."""

import functools
from collections.abc import AsyncIterator
from urllib.parse import unquote

from stower.common.docker import labels
from stower.common.docker.builds import ROOM_PATH
from stower.common.docker.frames import ROTATED_HEADER, STDERR, frame
from stower.common.docker.limits import BUILD_SHARES
from stower.common.docker.mounts import BIND_CHECK_PATH
from stower.common.docker.networks import USER_HEADER
from stower.common.http.exchange import (
    Body,
    HttpError,
    Request,
    Response,
    chunks,
    fetch,
    json_line,
    read_all,
)
from stower.common.http.router import Router
from stower.common.model.protocol import NETWORK, Node, Shared
from stower.common.model.values import Payload
from stower.common.runtime.waiting import Reactor
from stower.executor.runtimes.docker import bind_check, bridge, forwarding, inspection, rotation
from stower.executor.runtimes.docker.binds import Binds
from stower.executor.runtimes.docker.build_rooms import BuildRooms
from stower.executor.runtimes.docker.default_networks import DefaultNetworks
from stower.executor.runtimes.docker.enforcer import DockerEnforcer
from stower.executor.runtimes.docker.engine import Engine
from stower.executor.runtimes.docker.fetched_images import FetchedImages
from stower.executor.runtimes.docker.image_probes import ImageProbes
from stower.executor.runtimes.docker.pulls import Pulls
from stower.executor.runtimes.docker.upload_layers import UploadLayers
from stower.executor.runtimes.docker.watcher import Watcher


class DockerRoutes:
    def __init__(
        self,
        reactor: Reactor,
        engine: Engine,
        node: Node,
        *,
        watcher: Watcher,
        networks: DefaultNetworks,
        binds: Binds,
        enforcer: DockerEnforcer,
        pulls: Pulls,
        fetched: FetchedImages,
        layers: UploadLayers,
        probes: ImageProbes,
        rooms: BuildRooms,
    ) -> None:
        self._reactor = reactor
        self._engine = engine
        self._node = node
        self._watcher = watcher
        self._networks = networks
        self._binds = binds
        self._enforcer = enforcer
        self._pulls = pulls
        self.serve = Router(
            {
                **{
                    f"{m} /containers/{{}}": self._about_container
                    for m in ("GET", "HEAD", "POST", "PUT")
                },
                "GET /images/json": watcher.inventory.images.serve_list,
                "GET /system/df": watcher.inventory.images.serve_disk_usage,
                "DELETE /images/{}": layers.after_removal(self._pass_on),
                "POST /images/prune": layers.after_removal(self._pass_on),
                "GET /stower/image-files/{}": probes.serve_stat,
                f"POST {BIND_CHECK_PATH}": functools.partial(bind_check.serve, reactor, engine),
                "POST /commit": self._commit,
                "POST /images/create": self._create_image,
                "POST /images/load": fetched.serve_load,
                "POST /build": self._build,
                f"POST {ROOM_PATH}": rooms.hold,
                "POST /networks/create": self._create_network,
                "GET /networks/bridge": self._inspect_bridge,
                "POST /networks/bridge/{}": self._change_bridge,
                "GET /stower/unused-images": layers.after_removal(fetched.serve_unused),
                "DELETE /stower/unused-images/{}": fetched.serve_removal,
            },
            otherwise=self._engine.request,
        )

    async def _pass_on(self, request: Request, *_parts: str) -> Response:
        return await self._engine.request(request)

    async def _about_container(self, request: Request, path: str) -> Response:
        container, _, action = path.partition("/")
        engine_id = self._watcher.existing_id(container)
        request.path = f"/containers/{engine_id}/{action}"
        if action.startswith("exec/"):
            found = await self._engine.call("GET", f"/exec/{action.split('/')[1]}/json")
            if found["ContainerID"] != engine_id:
                raise HttpError(404, "No such exec instance")
            request.path = f"/{action}"
        try:
            if action == "update":
                return await self._enforcer.serve_update(request, container, engine_id)
            if action == "forward":
                return await forwarding.forward(self._reactor, self._engine, request, engine_id)
            if action == "json":
                found = await fetch(self._engine.request, request.again())
                found["Image"] = inspection.image_id(found)
                return Response.of(bridge.shown_on_bridge(found, self._networks.bridge_id))
            if action == "logs":
                return await self._logs(request, engine_id)
            if action == "archive":
                return await (await self._binds.serve_archive(container, request)).checked()
            if action == "exec":
                await self._binds.check_exec(container, request)
            response = await (await self._engine.request(request)).checked()
        except HttpError as error:  # The engine's id means nothing to the caller.
            raise HttpError(error.status, str(error).replace(engine_id, container)) from None
        if action.endswith(("attach", "/start")):
            response.body = self._unless_engine_died(response.body)
        if action == "attach" and request.flag("stderr"):
            response.body = await self._with_warnings(container, response.body)
        return response

    async def _logs(self, request: Request, engine_id: str) -> Response:
        found = await self._engine.call("GET", f"/containers/{engine_id}/json")
        response = await (await self._engine.request(request)).checked()
        if rotation.may_lack_start(found):
            response.headers[ROTATED_HEADER] = "1"
        return response

    async def _with_warnings(self, container: str, output: Body) -> Body:
        """Put the engine's warnings before the output of a container's first run.

        With a plain engine the client prints them at `create`. Stower answers a create long before
        any engine sees the container.
        """
        if not (warnings := self._watcher.warnings_of(container)):
            return output
        engine_id = self._watcher.existing_id(container)
        found = await self._engine.call("GET", f"/containers/{engine_id}/json")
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
        request.query["container"] = [self._watcher.existing_id(request.text("container"))]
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

    async def _inspect_bridge(self, request: Request) -> Response:
        """List every user's containers as members. The framework shows each user their own."""
        found = await fetch(self._engine.request, request.again())
        found["Containers"] = (found.get("Containers") or {}) | await self._networks.members()
        return Response.of(found)

    async def _change_bridge(self, request: Request, action: str) -> Response:
        """Connect a container to its user's default network, or disconnect it."""
        if not (user := _user_of(request)):
            return await self._engine.request(request)
        container = (await request.json()).get("Container", "")
        self._watcher.existing_id(container)
        own = self._networks.name_for(user)
        if action == "connect":
            networks = [await self._networks.provide(user)]
        else:
            joined = self._watcher.networks_of(container)
            networks = [each for each in (bridge.BRIDGE, own) if each in joined] or [own]
        # A stopped container can leave a network that has been removed only by force.
        force = {} if action == "connect" else {"Force": True}
        for network in networks:
            inner = request.again(await request.json() | force)
            inner.path = f"/networks/{network}/{action}"
            try:
                await fetch(self._engine.request, inner)
            except HttpError as error:
                raise HttpError(error.status, str(error).replace(own, bridge.BRIDGE)) from None
        return Response(200)

    async def _build(self, request: Request) -> Response:
        user, query = _user_of(request), request.query
        query["extrahosts"] = [
            *query.get("extrahosts", ()),
            inspection.build_marker(self._node.instance),
        ]
        if user and request.text("networkmode") in bridge.BRIDGE_NAMES:
            request.scope.enter_context(self._networks.kept(self._networks.name_for(user)))
            query["networkmode"] = [await self._networks.provide(user)]
        if self._engine.capabilities.has_cpu_shares and not request.integer("cpushares"):
            query["cpushares"] = [str(BUILD_SHARES)]
        return await self._engine.request(request)


def _user_of(request: Request) -> str:
    return unquote(request.headers.pop(USER_HEADER, ""))
