"""The driver for Mesos, as the framework sees it."""

import contextlib
import getpass
import logging

import msgspec

from stower.common.config.settings import MesosSettings
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Request, Response
from stower.common.http.router import Router
from stower.common.runtime.waiting import Pipe, first_of, within
from stower.framework.core.model.events import Remember
from stower.framework.drivers import DriverContext, DriverFactory
from stower.framework.drivers.abilities import Abilities, Feature
from stower.framework.drivers.foreign import web
from stower.framework.drivers.foreign.answers import not_known
from stower.framework.drivers.foreign.shell import ForeignDriver, RefusedForGood
from stower.framework.drivers.mesos import api
from stower.framework.drivers.mesos.core import events, launches, messages
from stower.framework.drivers.mesos.core.core import MesosCore
from stower.framework.drivers.mesos.sandbox import Sandbox

log = logging.getLogger(__name__)

ABILITIES = Abilities("mesos", frozenset({Feature.HOST, Feature.FORGET}), launches.check_options)
OFFER_SECONDS = 4.0  # This allows for a short filter, an allocation round or two, and some slack.
_CAPABILITIES = (
    "MULTI_ROLE PARTITION_AWARE GPU_RESOURCES RESERVATION_REFINEMENT TASK_KILLING_STATE".split()
)
_ID_NOTE = "mesos framework"


class _AgentsReply(msgspec.Struct):
    get_agents: messages.Agents


def factory(masters: str, settings: MesosSettings) -> DriverFactory:
    urls = api.master_urls(masters)
    api.tls_context(settings)
    if settings.secret_file:
        api.read_secret(settings)
    if settings.ca_file and not all(url.startswith("https") for url in urls):
        raise StowerError("mesos: ca_file goes with an https:// master")
    return DriverFactory(
        ABILITIES, lambda context: MesosDriver(context, urls, settings), OFFER_SECONDS
    )


class MesosDriver(ForeignDriver):
    def __init__(self, context: DriverContext, urls: list[str], settings: MesosSettings) -> None:
        core = MesosCore(context.reactor.seconds(), context.containers, settings)
        super().__init__(context, core)
        self._name = context.name
        self._settings = settings
        self._api = api.Api(context.reactor, urls, settings)
        self._id = context.notes.get(_ID_NOTE, "")
        self._calls: Pipe[events.Call] = Pipe()  # Both queues are replaced at each new connection.
        self._listings: Pipe[events.ListAgents] = Pipe()
        self._sandbox = sandbox = Sandbox(context.reactor, self._api, core, self.until_started)
        routes = {
            "GET /containers/{}/logs": sandbox.logs,
            "POST /containers/{}/attach": sandbox.attach,
        }
        self._router = Router(routes, not_known)

    @property
    def peer(self) -> str:
        return f"the Mesos master {self._api.master}"

    async def run(self) -> None:
        await self._api.open()
        await super().run()

    async def request(self, node: str, request: Request) -> Response:
        return await self._router(request)

    def _carry_out(self, order: events.Order) -> None:
        if isinstance(order, events.Call):
            self._calls.put(order)
        elif not self._listings:
            self._listings.put(order)

    async def _follow(self) -> None:
        self._api.next_master()
        with contextlib.ExitStack() as scope:
            own = await self._subscribe(scope, api.SCHEDULER, self._subscription())
            if not (
                isinstance(own.first, messages.Subscribed)
                and own.first.framework_id
                and own.stream_id
            ):
                raise self._error_for(own.first)
            self._set_id(own.first.framework_id.value)
            try:
                cluster = await self._subscribe(scope, api.OPERATOR, {"type": "SUBSCRIBE"})
            except HttpError as error:
                raise StowerError(f"its operator API: {error}") from None
            if not (isinstance(cluster.first, messages.Subscribed) and cluster.first.get_state):
                raise self._error_for(cluster.first)
            self._calls = Pipe()
            self._listings = Pipe()
            scope.callback(self._calls.end)
            self.submit(events.Connected(self._id, cluster.first.get_state))
            log.info("subscribed to %s as %s", self.peer, self._id)
            await first_of(
                self._read(own), self._read(cluster), self._send(own.stream_id), self._list()
            )

    async def _subscribe(
        self, scope: contextlib.ExitStack, path: str, call: messages.Json
    ) -> api.Subscription:
        return await within(
            self._reactor, web.ANSWER_SECONDS, self._api.subscribe(scope, path, call)
        )

    def _subscription(self) -> messages.Json:
        settings = self._settings
        known = {"value": self._id} if self._id else None
        info = {
            "id": known,
            "name": self._name,
            "user": settings.run_as or getpass.getuser(),
            "principal": settings.principal,
            "roles": [settings.role],
            "failover_timeout": settings.failover_timeout,
            "checkpoint": True,
            "capabilities": [{"type": each} for each in _CAPABILITIES],
        }
        body = {
            "framework_info": {name: value for name, value in info.items() if value},
            "suppressed_roles": [settings.role],
        }
        return {"type": "SUBSCRIBE", "subscribe": body} | ({"framework_id": known} if known else {})

    def _set_id(self, framework: str) -> None:
        """Remember the framework id. It is stored before any launch, since offers come later."""
        self._id = self._sandbox.framework = framework
        self._deliver(Remember(_ID_NOTE, framework))

    def _error_for(self, body: messages.Body | None) -> Exception:
        if not isinstance(body, messages.Error):
            return ConnectionError(
                "its reply is malformed: a stream does not begin with SUBSCRIBED"
            )
        if body.message == "Framework failed over":
            return RefusedForGood(f"another process has subscribed to Mesos as {self._id}")
        if body.message == "Framework has been removed":
            self._set_id("")
            return ConnectionError("it has removed this framework and its tasks; we start afresh")
        return ConnectionError(f"it refuses us: {body.message}")

    async def _read(self, subscription: api.Subscription) -> None:
        async for body in subscription.rest:
            if isinstance(body, messages.Error):
                raise self._error_for(body)
            self.submit(body)
            await self.wait_until_ready()

    async def _send(self, stream_id: str) -> None:
        """Send the calls in order. A failure ends the subscription, so no call arrives late."""
        async for call in self._calls:
            body = {
                "type": call.type,
                "framework_id": {"value": self._id},
                call.type.lower(): call.body,
            }
            try:
                await self._api.call(self._api.master + api.SCHEDULER, body, stream_id)
            except HttpError as error:
                if call.type == "ACCEPT" and error.status == 400 and "Failed to" in str(error):
                    infos = call.body["operations"][0]["launch"]["task_infos"]
                    self.submit(
                        events.Rejected(tuple(t["task_id"]["value"] for t in infos), str(error))
                    )
                raise

    async def _list(self) -> None:
        async for _ in self._listings:
            reply = await self._api.call(self._api.master + api.OPERATOR, {"type": "GET_AGENTS"})
            self.submit(web.decode(reply, _AgentsReply).get_agents)
