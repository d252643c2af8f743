"""Logs and attach, through the API server."""

import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable

from stower.common.docker.frames import STDOUT, frame
from stower.common.docker.times import read_timestamp, show_time
from stower.common.errors import Unsupported
from stower.common.http.exchange import HttpError, Request, Response, chunks
from stower.common.runtime.waiting import Signal
from stower.framework.drivers.foreign.answers import raw_stream
from stower.framework.drivers.foreign.core.runs import Run
from stower.framework.drivers.kubernetes.api import Api
from stower.framework.drivers.kubernetes.channels import Channels
from stower.framework.drivers.kubernetes.core.core import KubernetesCore
from stower.framework.drivers.kubernetes.core.objects import MAIN, OwnPodStatus

_ONE_LOG = "standard error by itself: a pod has one log"


def pod_path(key: str) -> str:
    namespace, _, name = key.partition("/")
    return f"/api/v1/namespaces/{namespace}/pods/{name}"


class Streams:
    def __init__(
        self, api: Api, core: KubernetesCore, until_started: Callable[[Run], Awaitable[None]]
    ) -> None:
        self._api = api
        self._core = core
        self._until_started = until_started
        self._readers: Counter[str] = Counter()  # The number of readers of each pod.
        self._left = Signal()
        self._terminals: dict[str, list[Channels]] = {}  # Each container's attached terminals.
        self._sizes: dict[str, tuple[int, int]] = {}

    def path_of(self, container: str) -> str:
        return pod_path(self._pod(self._core.runs.last.get(container))[0])

    def has_readers(self, pod: str) -> bool:
        return pod in self._readers

    async def until_unread(self, pod: str) -> None:
        while pod in self._readers:
            await self._left.wait()

    async def logs(self, request: Request, container: str) -> Response:
        if read_timestamp("until", request.text("until")):
            raise Unsupported("logs --until")
        if not request.flag("stdout"):
            raise Unsupported(_ONE_LOG)
        since = read_timestamp("since", request.text("since"))
        pod, own = self._pod(self._core.runs.last.get(container))
        self._hold(request, pod)
        query = {
            "follow": int(request.flag("follow")),
            "timestamps": int(request.flag("timestamps")),
            "tailLines": request.text("tail") if request.text("tail").isdecimal() else None,
            "sinceTime": show_time(math.floor(since)) if since > 0 else None,
        }
        return raw_stream(request, await self._log(request, pod, own, **query))

    async def attach(self, request: Request, container: str) -> Response:
        """Attach to a pod. It cannot wait for a client, so early output comes from its log."""
        if request.flag("stderr") and not request.flag("stdout"):
            raise Unsupported(_ONE_LOG)
        runs = self._core.runs
        run = runs.current.get(container) or runs.last.get(container)
        if run is None:
            raise HttpError(409, "its pod is gone")
        whole = request.flag("logs") or run.attachments > 0
        run.attachments = max(run.attachments - 1, 0)
        self._hold(request, self._core.pods.key(run))

        async def output() -> AsyncIterator[bytes]:
            await self._until_started(run)
            try:
                async for chunk in await self._attached(request, run, whole):
                    yield chunk
            except HttpError:
                if run.started_at:  # A pod that never ran has no output to miss.
                    raise

        return raw_stream(request, output())

    async def _attached(self, request: Request, run: Run, whole: bool) -> AsyncIterator[bytes]:
        pod, own = self._pod(run)
        source = request.upgraded if request.flag("stdin") and own.stdin else None
        # A log has whole lines only, so a prompt would not show in it.
        from_log = whole and request.flag("stdout") and not (own.tty and source)
        if request.flag("stream") and not run.ended and (source or not from_log):
            try:
                channels = await self._open(request, run, own, source, with_output=not from_log)
            except ConnectionError:
                if not whole:
                    raise
            else:
                if not from_log:
                    return channels.output()
        if not (whole and request.flag("stdout")):
            return chunks(b"")
        return await self._log(request, pod, own, follow=int(request.flag("stream")))

    async def _open(
        self,
        request: Request,
        run: Run,
        own: OwnPodStatus,
        source: AsyncIterator[bytes] | None,
        with_output: bool,
    ) -> Channels:
        socket = await self._api.socket(
            request.scope,
            f"{pod_path(self._core.pods.key(run))}/attach",
            container=MAIN,
            stdin=int(source is not None),
            stdout=int(with_output and request.flag("stdout")),
            stderr=int(with_output and request.flag("stderr") and not own.tty),
            tty=int(own.tty),
        )
        channels = Channels(socket, own.tty)
        if source is not None:
            channels.feed(request.scope, source)
        if own.tty:
            self._terminals.setdefault(run.container, []).append(channels)
            request.scope.callback(self._leave_terminal, run.container, channels)
            if size := self._sizes.get(run.container):
                await channels.resize(*size)
        return channels

    def _leave_terminal(self, container: str, channels: Channels) -> None:
        self._terminals[container].remove(channels)
        if not self._terminals[container]:
            del self._terminals[container]

    async def resize(self, request: Request, container: str) -> Response:
        """Resize a terminal. The size is kept, since it may arrive before the attach."""
        live = self._core.runs.current
        self._sizes = {key: size for key, size in self._sizes.items() if key in live}
        size = self._sizes[container] = (request.integer("h") or 0, request.integer("w") or 0)
        for channels in list(self._terminals.get(container, ())):
            await channels.resize(*size)
        return Response(200)

    async def _log(
        self, request: Request, pod: str, own: OwnPodStatus, **query: object
    ) -> AsyncIterator[bytes]:
        path = f"{pod_path(pod)}/log"
        response = await self._api.stream(request.scope, path, None, container=MAIN, **query)
        return (chunk if own.tty else frame(STDOUT, chunk) async for chunk in chunks(response.body))

    def _pod(self, run: Run | None) -> tuple[str, OwnPodStatus]:
        pod = self._core.pods.known.get(self._core.pods.key(run)) if run else None
        if pod is None or pod.own is None:
            raise HttpError(409, "its pod has been deleted, and its logs with it")
        return pod.key, pod.own

    def _hold(self, request: Request, pod: str) -> None:
        def leave() -> None:
            self._readers -= Counter([pod])
            self._left.wake()

        self._readers[pod] += 1
        request.scope.callback(leave)
