"""The driver for Kubernetes, as the framework sees it."""

import contextlib
import logging
import secrets

from stower.common.config.settings import KubernetesSettings
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Request, Response
from stower.common.http.router import Route, Router
from stower.common.model.protocol import Task
from stower.common.runtime.waiting import Pipe, first_of, sleep, spawn, within
from stower.common.text.units import printable
from stower.framework.core.model.events import Remember
from stower.framework.drivers import DriverContext, DriverFactory
from stower.framework.drivers.abilities import Abilities, Feature
from stower.framework.drivers.foreign.answers import not_known
from stower.framework.drivers.foreign.shell import ForeignDriver, RefusedForGood
from stower.framework.drivers.kubernetes.api import Api, check_source
from stower.framework.drivers.kubernetes.core import events, manifests, objects
from stower.framework.drivers.kubernetes.core.core import KubernetesCore
from stower.framework.drivers.kubernetes.execs import Execs
from stower.framework.drivers.kubernetes.streams import Streams, pod_path
from stower.framework.drivers.kubernetes.watching import Expired, Watcher

log = logging.getLogger(__name__)

ABILITIES = Abilities(
    "kubernetes", frozenset({Feature.EXEC, Feature.INPUT}), manifests.check_options
)
CREATES_AT_A_TIME, STOPS_AT_A_TIME = 32, 8
READ_SECONDS = 30  # A pod that has ended is kept so long for clients that are reading its log.


def factory(settings: KubernetesSettings) -> DriverFactory:
    check_source(settings)
    return DriverFactory(ABILITIES, lambda context: KubernetesDriver(context, settings))


class KubernetesDriver(ForeignDriver):
    def __init__(self, context: DriverContext, settings: KubernetesSettings) -> None:
        self._core = core = KubernetesCore(context.reactor.seconds(), context.containers)
        super().__init__(context, core)
        self._settings = settings
        # The owner is random, since two frameworks of one name would delete each other's pods.
        self._owner = context.notes.get("kubernetes owner") or secrets.token_hex(8)
        self._namespace = (
            context.notes.get("kubernetes namespace", "") if core.runs.places() else ""
        )
        context.deliver(Remember("kubernetes owner", self._owner))
        self._api = api = Api(context.reactor, settings)
        self._policies: set[str] = set()  # These NetworkPolicies are known to exist.
        self._creates: Pipe[events.Order] = Pipe()
        self._stops: Pipe[events.Order] = Pipe()
        for _ in range(CREATES_AT_A_TIME):
            spawn(self._work(self._creates))
        for _ in range(STOPS_AT_A_TIME):
            spawn(self._work(self._stops))
        self._streams = streams = Streams(api, core, self.until_started)
        execs = Execs(api, streams.path_of)
        routes: dict[str, Route] = {
            "GET /containers/{}/logs": streams.logs,
            "POST /containers/{}/attach": streams.attach,
            "POST /containers/{}/exec": execs.create,
            "POST /containers/{}/exec/{}/start": execs.start,
            "POST /containers/{}/exec/{}/resize": execs.resize,
            "GET /containers/{}/exec/{}/json": execs.inspect,
            "POST /containers/{}/resize": streams.resize,
        }
        self._router = Router(routes, not_known)

    @property
    def peer(self) -> str:
        return f"the API server {self._api.server}".strip()

    async def request(self, node: str, request: Request) -> Response:
        return await self._router(request)

    async def _follow(self) -> None:
        api, settings, reactor = self._api, self._settings, self._reactor
        await api.prepare()
        if self._namespace not in ("", api.namespace):
            raise RefusedForGood(
                f"its pods are in the namespace {self._namespace}, not {api.namespace}: "
                "remove its containers first, or give another --dir"
            )
        self._deliver(Remember("kubernetes namespace", api.namespace))
        nodes = Watcher(
            reactor,
            api,
            "/api/v1/nodes",
            objects.NodeObject,
            lambda n: objects.kube_node(n, settings),
        )
        pods = Watcher(
            reactor,
            api,
            "/api/v1/pods",
            objects.PodObject,
            lambda pod: objects.pod(pod, settings.gpu_resource, self._owner, api.namespace),
            "spec.nodeName!=",
        )

        def tell(found: objects.KubernetesNode | objects.Pod, deleted: bool) -> None:
            self.submit(events.Watched(found, deleted))

        while True:
            with contextlib.suppress(Expired):
                self._policies.clear()
                self.submit(events.ListingBegan(api.namespace))
                self.submit(events.Listed(await nodes.list_all(), await pods.list_all()))
                log.info("following %s, with pods in the namespace %s", self.peer, api.namespace)
                await first_of(
                    nodes.watch(tell, self.wait_until_ready),
                    pods.watch(tell, self.wait_until_ready),
                )
            await sleep(reactor, 1)

    def _carry_out(self, order: events.Order) -> None:
        if isinstance(order, events.Create):
            self._creates.put(order)
        elif isinstance(order, events.Delete) and self._is_ended_with_readers(order.pod):
            spawn(self._delete_later(order))
        else:
            self._stops.put(order)

    def _is_ended_with_readers(self, key: str) -> bool:
        pod = self._core.pods.known.get(key)
        return bool(pod and pod.own and pod.own.state.terminated and self._streams.has_readers(key))

    async def _delete_later(self, order: events.Delete) -> None:
        with contextlib.suppress(TimeoutError):
            await within(self._reactor, READ_SECONDS, self._streams.until_unread(order.pod))
        self._stops.put(order)

    async def _work(self, orders: Pipe[events.Order]) -> None:
        async for order in orders:
            try:
                await self._call(order)
            except (StowerError, ConnectionError) as error:
                status = getattr(error, "status", 0)
                if status != 404 and not isinstance(order, events.Create):
                    log.warning("cannot stop the pod %s: %s", order.pod, printable(str(error)))
                self.submit(events.Answered(order, status, str(error)))
            else:
                self.submit(events.Answered(order, 200))

    async def _provide_policies(self, task: Task) -> None:
        """No pod is created without its policies. Each is sent once after a listing."""
        path = f"/apis/networking.k8s.io/v1/namespaces/{self._api.namespace}/networkpolicies"
        for name, policy in manifests.network_policies(task, self._owner).items():
            if name not in self._policies:
                try:
                    await self._api.call("POST", path, policy)
                except HttpError as error:
                    if error.status != 409:
                        raise
                self._policies.add(name)

    async def _call(self, order: events.Order) -> None:
        match order:
            case events.Create(task=task):
                await self._provide_policies(task)
                run = self._core.runs.live.get(task.id)
                if run is None or run.grace is not None:
                    raise ConnectionError("it is no longer wanted")
                pod = manifests.manifest(task, order.node, self._owner, self._settings)
                await self._api.call("POST", f"/api/v1/namespaces/{self._api.namespace}/pods", pod)
            case events.Expire():
                patch = {"spec": {"activeDeadlineSeconds": 1}}
                await self._api.call("PATCH", pod_path(order.pod), patch)
            case events.Delete():
                await self._api.call("DELETE", pod_path(order.pod), gracePeriodSeconds=order.grace)
