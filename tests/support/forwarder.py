"""Run inside an engine's namespace: passes a port on its loopback to a registry's Unix socket.

While the file `pace` exists beside the socket, each 64 KiB of a response waits for as many seconds
as the file says.
"""

import contextlib
import socket
import sys
import threading
import time
from pathlib import Path


def copy(source, target, pace=None):
    with contextlib.suppress(OSError):
        sent = 0
        while data := source.recv(65536):
            sent += len(data)
            began = time.monotonic()
            while pace and sent > 65536 and time.monotonic() - began < seconds(pace):
                time.sleep(0.01)
            target.sendall(data)
    for each in (source, target):
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def seconds(pace):
    try:
        return float(pace.read_text() or 0)
    except FileNotFoundError:
        return 0


def main(port, path):
    listener = socket.create_server(("127.0.0.1", int(port)))
    print("listening", flush=True)
    while True:
        client, _ = listener.accept()
        registry = socket.socket(socket.AF_UNIX)
        registry.connect(path)
        for arguments in ((client, registry), (registry, client, Path(path).with_name("pace"))):
            threading.Thread(target=copy, args=arguments, daemon=True).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
