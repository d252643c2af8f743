"""Keeps the processes of a local cluster running, and stops them in order."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from stower.common.api.client import Api, address_in
from stower.common.config.paths import vacant_socket
from stower.common.errors import StowerError

READY_SECONDS = 120
STOP_SECONDS = 20
_STABLE_SECONDS = 5  # A process that dies sooner than this is started again after a longer pause.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(slots=True)
class Child:
    name: str
    arguments: list[str]
    env: dict[str, str] = field(default_factory=dict)
    process: subprocess.Popen[bytes] | None = None
    started_at: float = 0.0
    pause: float = 0.0
    due: float = 0.0  # The time at which to start the process, if it is not running.

    @property
    def is_node(self) -> bool:
        return self.arguments[0] == "executor"


class Supervisor:
    def __init__(self, folder: Path, children: list[Child]) -> None:
        self.folder = folder
        self._children = children
        self.stop_signal = 0
        self.standby = ""  # If the framework is a standby, this says where the leader is.
        # The children hold the pipe's reading end. They exit when it closes because we were killed.
        self._lifeline, self._lifeline_held = os.pipe()
        self._wakeup, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in STOP_SIGNALS:
            # Under nohup, SIGHUP stays ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_stop_signal)

    def _on_stop_signal(self, number: int, _frame: object) -> None:
        self.stop_signal = self.stop_signal or number

    def start(self) -> None:
        """Return when every node is ready, or a signal has asked us to stop."""
        try:
            self._start()
        except StowerError:
            # SIGTERM leaves the containers of an earlier cluster running.
            self._end(self._children, signal.SIGTERM)
            raise

    def _start(self) -> None:
        for name in ("master.sock", "docker.sock"):
            vacant_socket(address_in(self.folder, name))
        for child in self._children:
            self._spawn(child)
        deadline = time.monotonic() + READY_SECONDS
        while not self.stop_signal and (missing := self._missing_nodes()):
            for child in self._children:
                if child.process is not None and child.process.poll() is not None:
                    raise StowerError(
                        f"{child.name} did not start: {self._last_log_message(child)}"
                    )
            if time.monotonic() > deadline:
                raise StowerError(f"{missing[0]} is not ready; see {self.folder / 'logs'}")
            self._sleep(0.05)

    def _missing_nodes(self) -> list[str]:
        try:
            nodes = Api(address_in(self.folder), timeout=2).call("GET", "/stower/v1/nodes")
        except StowerError as error:
            self.standby = str(error) if str(error).startswith("standby") else ""
            return [] if self.standby else [f"the framework ({error})"]
        ready = {node["name"] for node in nodes if node["state"] != "unreachable"}
        return [each.name for each in self._children if each.is_node and each.name not in ready]

    def run(self, done: Callable[[], object]) -> None:
        """Restart any child that dies, until `done` or a signal says to stop."""
        while not self.stop_signal and not done():
            now = time.monotonic()
            for child in self._children:
                if child.process is not None and child.process.poll() is not None:
                    quick = now - child.started_at < _STABLE_SECONDS
                    child.pause = min(child.pause * 2 or 0.05, 2) if quick else 0
                    child.process = None
                    child.due = now + child.pause
                if child.process is None and child.due <= now:
                    self._spawn(child)
            waits = [child.due - now for child in self._children if child.process is None]
            self._sleep(min(waits, default=None))

    def stop(self) -> list[str]:
        """Stop everything, containers included. Return what went wrong."""
        nodes = [child for child in self._children if child.is_node]
        # The framework goes first, so that the room that is freed starts nothing more.
        self._end([c for c in self._children if c.name == "framework"], signal.SIGTERM)
        self._end(nodes, signal.SIGUSR1)
        problems = self.stop_tasks([c for c in nodes if not c.process or c.process.returncode])
        problems += self.stop_pool()
        self._end(self._children, signal.SIGTERM)
        return problems

    def stop_pool(self) -> list[str]:
        """Stop the machines of the provider `local`. Machines of other providers keep running."""
        if not (self.folder / "pool").exists():
            return []
        from stower.framework.providers.local import halt  # This module is slow to import.

        return [f"{name}: cannot stop its containers" for name in halt(self.folder)]

    def stop_tasks(self, nodes: list[Child]) -> list[str]:
        """Stop the tasks of executors that exited without stopping them."""
        nodes = [child for child in nodes if (self.folder / "nodes" / child.name).exists()]
        for child in nodes:
            self._spawn(child, "--stop-tasks")
        self._end(nodes, None)
        failed = (child for child in nodes if child.process and child.process.returncode)
        return [f"{child.name}: {self._last_log_message(child)}" for child in failed]

    def _end(self, children: Iterable[Child], number: int | None) -> None:
        processes = [child.process for child in children if child.process is not None]
        if number is not None:
            for process in processes:
                process.send_signal(number)
        deadline = time.monotonic() + STOP_SECONDS
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            process.kill()
            process.wait()

    def _spawn(self, child: Child, *extra: str) -> None:
        path = self._log(child)
        path.parent.mkdir(exist_ok=True)
        # The settings from the environment are already among the child's arguments.
        env = {name: value for name, value in os.environ.items() if not name.startswith("STOWER_")}
        with path.open("ab") as log:
            child.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "stower.cli", *child.arguments, *extra],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env
                | child.env
                | {"STOWER_LIFELINE": str(self._lifeline), "STOWER_LOG": str(path)},
                pass_fds=[self._lifeline],
                # Ctrl-C must reach only the supervisor, which stops the children in order.
                start_new_session=True,
            )
        child.started_at = time.monotonic()

    def _log(self, child: Child) -> Path:
        return self.folder / "logs" / f"{child.name}.log"

    def _last_log_message(self, child: Child) -> str:
        lines = self._log(child).read_text(errors="replace").strip().splitlines()
        last = lines[-1] if lines else "it gave no reason"
        with contextlib.suppress(ValueError, KeyError, TypeError):
            return str(json.loads(last)["message"])
        return last.removeprefix("stower: ")

    def _sleep(self, seconds: float | None) -> None:
        """Sleep until the time is up or any signal comes, such as that of a child's death."""
        if select.select([self._wakeup], [], [], seconds and max(seconds, 0))[0]:
            os.read(self._wakeup, 4096)
