"""`stower up` and `stower down`."""

import contextlib
import errno
import fcntl
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from stower.cli.base import config
from stower.cli.base.connection import chosen_api
from stower.cli.base.parser import Parser, UsageError, complain
from stower.cli.launch import layout, monitoring
from stower.cli.launch.supervisor import Supervisor
from stower.common.api.client import Api, ApiError, address_in, chosen_dir, container_path
from stower.common.config.paths import hold_pid_file, pid_holder, private_dir
from stower.common.config.settings import (
    ClusterSettings,
    ExecutorSettings,
    FrameworkSettings,
    MasterSettings,
    PoolSettings,
)
from stower.common.errors import StowerError
from stower.common.text.units import plural

_COMMAND_GRACE_SECONDS = 3


def up(parser: Parser, argv: list[str]) -> int:
    parser.usage = "stower up [-d] [--dir DIR] [--node SPEC]... [OPTION]... [-- COMMAND...]"
    parser.epilog = (
        "With COMMAND, runs it once the cluster is ready, shuts down, and exits with its status. "
        "Without --dir, that cluster is a temporary one."
    )
    add = parser.add_argument
    add("-d", "--detach", action="store_true", help="return once every node is ready")
    add("--dir", type=Path, help="where the cluster keeps its state and sockets")
    add(
        "--node",
        action="append",
        default=[],
        metavar="SPEC",
        help="name=a,count=2,cpus=4,memory=8g,gpus=2,site=east,label.disk=ssd,engine=unix://PATH; "
        "every key is optional (default: one node, this machine)",
    )
    add("--record", type=Path, metavar="FILE", help="record for `stower replay`")
    monitoring.add_options(parser, whose="the framework's")
    config.add_options(
        parser,
        ClusterSettings,
        MasterSettings,
        FrameworkSettings,
        PoolSettings,
        ExecutorSettings,
        without="name",
    )
    split = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse(argv[:split])
    command = argv[split + 1 :]
    if args.detach and command:
        raise UsageError("give either -d or a COMMAND")
    temporary = command and not args.dir and not os.environ.get("STOWER_DIR")
    cluster = layout.Layout(args, None if temporary else chosen_dir(args.dir))
    if temporary:
        folder = Path(tempfile.mkdtemp(prefix="stower-"))
        try:
            with _running(cluster, folder, temporary=True) as supervisor:
                return _run_command(supervisor, command)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    folder = private_dir(chosen_dir(args.dir))
    cluster.check_databases(folder)
    if args.detach:
        return _detach(cluster, folder, lambda: _announce(folder, args.dir, detached=True))
    with _running(cluster, folder) as supervisor:
        if command:
            return _run_command(supervisor, command)
        if not supervisor.stop_signal:
            _announce(folder, args.dir, detached=False)
        supervisor.run(done=lambda: False)
    return 0


@contextlib.contextmanager
def _running(cluster: layout.Layout, folder: Path, temporary: bool = False) -> Iterator[Supervisor]:
    hold_pid_file(folder / "up.pid", "a cluster")
    supervisor = Supervisor(folder, cluster.children(folder))
    supervisor.start()
    try:
        if not supervisor.stop_signal:
            for name in cluster.dropped(folder):
                with contextlib.suppress(ApiError):
                    _forget_if_empty(Api(address_in(folder)), name)
        cluster.save(folder)
        yield supervisor
    finally:
        if temporary:
            _remove_containers(Api(address_in(folder), timeout=10))
        if not (problems := supervisor.stop()):
            # A pid file that is left tells `stower down` that it has work to do.
            (folder / "up.pid").unlink()
        for problem in problems:
            complain(problem)


def _forget_if_empty(api: Api, node: str) -> None:
    """The node may have been left out by mistake, so it stays while it has anybody's data."""
    containers = api.call("GET", "/containers/json", all=1, filters=json.dumps({"node": [node]}))
    volumes = api.call("GET", "/volumes")["Volumes"] or ()
    if not (containers or any((each.get("Status") or {}).get("Node") == node for each in volumes)):
        api.call("DELETE", f"/stower/v1/nodes/{node}")


def _announce(folder: Path, given_dir: Path | None, detached: bool) -> None:
    address = address_in(folder)
    try:
        nodes = Api(address).call("GET", "/stower/v1/nodes")
    except ApiError as error:
        print(f"Stower is up as a {error}.", file=sys.stderr)
        return
    down = f"stower down --dir {shlex.quote(str(given_dir))}" if given_dir else "stower down"
    how = f"`{down}` stops it" if detached else "Ctrl-C stops it"
    print(f"Stower is up with {plural(len(nodes), 'node')}; {how}.", file=sys.stderr)
    for node in nodes:
        if node["state"] != "ready":
            note = f": {node['note']}" if node["note"] else ""
            complain(f"{node['name']} is {node['state']}{note}")
    print(
        "export",
        *(f"{name}={shlex.quote(value)}" for name, value in _addresses(folder).items()),
        flush=True,
    )


def _addresses(folder: Path) -> dict[str, str]:
    address = address_in(folder)
    master = address_in(folder, "master.sock")
    return {"DOCKER_HOST": address, "STOWER_HOST": address, "STOWER_MASTER": master}


def _detach(cluster: layout.Layout, folder: Path, announce: Callable[[], None]) -> int:
    """Run the cluster in a child process, which reports the outcome of its start on a pipe."""
    outcome, report = os.pipe()
    if pid := os.fork():
        os.close(report)
        try:
            with open(outcome, encoding="utf-8", errors="replace") as pipe:
                text = pipe.read()
        except KeyboardInterrupt:
            os.kill(pid, signal.SIGTERM)
            os.waitpid(pid, 0)
            raise
        if text != "ready":
            os.waitpid(pid, 0)
            raise StowerError(text or f"the cluster did not start; see {folder / 'logs'}")
        announce()
        return 0
    os.setsid()
    (folder / "logs").mkdir(exist_ok=True)
    log = os.open(folder / "logs" / "up.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
        os.dup2(source, target)
    try:
        with _running(cluster, folder) as supervisor:
            with contextlib.suppress(BrokenPipeError):
                os.write(report, b"" if supervisor.stop_signal else b"ready")
            os.close(report)
            supervisor.run(done=lambda: False)
    except StowerError as error:
        os.write(report, str(error).encode(errors="replace"))
    return 0


def _run_command(supervisor: Supervisor, command: list[str]) -> int:
    if supervisor.stop_signal:
        return 128 + supervisor.stop_signal
    env = {name: value for name, value in os.environ.items() if name != "DOCKER_CONTEXT"} | {
        **_addresses(supervisor.folder),
        # COMMAND must find this `stower`, whether or not its virtual environment is activated.
        "PATH": os.pathsep.join(
            [os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)]
        ),
    }
    try:
        process = subprocess.Popen(command, env=env)
    except OSError as error:
        # The error may come from a folder on the PATH that cannot be searched.
        unlisted = "/" not in command[0] and not shutil.which(command[0], os.F_OK, env["PATH"])
        cause = errno.ENOENT if unlisted else error.errno or errno.ENOEXEC
        complain(f"cannot run {command[0]}: {os.strerror(cause)}")
        return 127 if cause == errno.ENOENT else 126
    supervisor.run(done=lambda: process.poll() is not None)
    if supervisor.stop_signal:
        if supervisor.stop_signal != signal.SIGINT or not _in_foreground():
            # A terminal has already sent its Ctrl-C to the command.
            process.send_signal(supervisor.stop_signal)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_COMMAND_GRACE_SECONDS)
        process.kill()
        process.wait()
        return 128 + supervisor.stop_signal
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _in_foreground() -> bool:
    return any(os.isatty(each) and os.tcgetpgrp(each) == os.getpgrp() for each in (0, 1, 2))


def _remove_containers(api: Api) -> None:
    """Remove all containers. Queued ones go first, so that freed room does not start them."""
    with contextlib.suppress(StowerError):
        listed = api.call("GET", "/containers/json", all=1)
        for container in sorted(listed, key=lambda each: bool(each["Node"])):
            with contextlib.suppress(StowerError):
                api.call("DELETE", container_path(container["Id"]), force=1, v=1)


def down(parser: Parser, argv: list[str]) -> int:
    parser.add_argument("--dir", type=Path, help="as given to `stower up`")
    args = parser.parse(argv)
    args.host = None
    folder = chosen_api(args).folder  # Find the cluster in the same way as `stower ps` does.
    if pid := pid_holder(folder / "up.pid"):
        with (folder / "up.pid").open("rb") as file:
            os.kill(pid, signal.SIGTERM)
            fcntl.flock(file, fcntl.LOCK_SH)  # The lock is granted once `stower up` has exited.
        if not (folder / "up.pid").exists():
            print(f"Stopped the cluster in {folder}.", file=sys.stderr)
            return 0
    # `stower up` was killed, or could not stop everything. Containers may still be running.
    if not (folder / "up.pid").exists():
        raise StowerError(f"no cluster is running in {folder}")
    nodes = [{"allow_host": "true"} | node for node in layout.saved_nodes(folder)]
    children = layout.executors(folder, nodes)
    supervisor = Supervisor(folder, children)
    problems = supervisor.stop_tasks(children) + supervisor.stop_pool()
    if problems:
        raise StowerError(problems[0])
    (folder / "up.pid").unlink()
    return 0
