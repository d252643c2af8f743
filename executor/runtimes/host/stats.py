"""`docker stats` for a host process and its descendants."""

import contextlib
import os
import time
from collections.abc import AsyncIterator
from typing import Any

import psutil

from stower.common.docker.times import NEVER, show_time
from stower.common.http.exchange import Request, Response, json_line
from stower.common.runtime.waiting import Reactor, sleep
from stower.executor.runtimes.host.process import HostProcess


def stats(reactor: Reactor, request: Request, process: HostProcess) -> Response:
    streaming = request.flag("stream") or not request.text("stream")

    async def samples() -> AsyncIterator[bytes]:
        last: dict[str, Any] = {"read": NEVER, "cpu_stats": {}}
        # A share of CPU is computed from two samples.
        if not streaming and not request.flag("one-shot"):
            last = _sample(process)
            await sleep(reactor, 1)
        while True:
            sample = _sample(process)
            yield json_line(sample | {"preread": last["read"], "precpu_stats": last["cpu_stats"]})
            if not streaming:
                return
            last = sample
            await sleep(reactor, 1)

    return Response(200, samples(), {"content-type": "application/json"})


def _sample(process: HostProcess) -> dict[str, Any]:
    run = process.run()
    members = []
    with contextlib.suppress(psutil.Error):
        if run.running:
            members = [leader := psutil.Process(run.pid), *leader.children(recursive=True)]
    user, kernel, memory, threads = 0.0, 0.0, 0, 0
    for member in members:
        with contextlib.suppress(psutil.Error), member.oneshot():
            times = member.cpu_times()  # Its children count here once it has waited for them.
            user += times.user + times.children_user
            kernel += times.system + times.children_system
            memory += member.memory_info().rss
            threads += member.num_threads()
    cpus = os.cpu_count() or 1
    return {
        "read": show_time(time.time()),
        "pids_stats": {"current": threads},
        "memory_stats": {"usage": memory, "limit": psutil.virtual_memory().total, "stats": {}},
        "cpu_stats": {
            "cpu_usage": {
                "total_usage": int((user + kernel) * 1e9),
                "usage_in_usermode": int(user * 1e9),
                "usage_in_kernelmode": int(kernel * 1e9),
            },
            "system_cpu_usage": time.monotonic_ns() * cpus,
            "online_cpus": cpus,
        },
    }
