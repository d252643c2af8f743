"""Stands in for `ssh`, `scp` and `systemctl` on hosts that are network namespaces.

Each host's own paths lie under a folder of $HOSTS. A unit is run as its ExecStart says.
"""

import configparser
import os
import re
import select
import shlex
import signal
import subprocess
import sys
from pathlib import Path

OWN_PATHS = r"(?<![\w.])(/var/lib/stower|/etc/systemd|/opt/stower|/usr/local/bin|/run/docker\.sock)"


def on(root, text):
    return re.sub(OWN_PATHS, rf"{root}\1", text)


def ssh(host, *words):
    root = Path(os.environ["HOSTS"], host)
    network = f"--net=/run/netns/{(root / 'namespace').read_text()}"
    script = f"hostname host{host[-1]}; {on(root, ' '.join(words))}"
    env = {"PATH": os.environ["PATH"], "HOST_ROOT": str(root)}
    os.execvpe("nsenter", ["nsenter", network, "unshare", "--uts", "sh", "-c", script], env)


def scp(*words):
    paths = (re.sub(r"^([0-9.]+):", rf"{os.environ['HOSTS']}/\1", word) for word in words)
    os.execvp("cp", ["cp", *paths])


def systemctl(verb, *names):
    root = Path(os.environ["HOST_ROOT"])
    for name in set(names) - {"--now"}:
        unit = configparser.ConfigParser()
        unit.read_string((root / f"etc/systemd/system/{name}.service").read_text())
        pid_file = root / f"{name}.pid"
        if verb == "reload":
            subprocess.run(shlex.split(on(root, unit["Service"]["ExecReload"])), check=True)
        if verb in ("stop", "restart", "disable") and pid_file.exists():
            stop(int(pid_file.read_text()))
            pid_file.unlink()
        if verb in ("start", "restart", "enable"):
            with (root / f"{name}.log").open("ab") as log:
                command = shlex.split(on(root, unit["Service"]["ExecStart"]))
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
            pid_file.write_text(str(process.pid))


def stop(pid):
    try:
        ended = os.pidfd_open(pid)
        signal.pidfd_send_signal(ended, signal.SIGTERM)
    except ProcessLookupError:
        return
    select.select([ended], [], [])


if __name__ == "__main__":
    {"ssh": ssh, "scp": scp, "systemctl": systemctl}[sys.argv[1]](*sys.argv[2:])
