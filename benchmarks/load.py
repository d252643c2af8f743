"""The client and the steps of a measurement, the same for Stower and for its peers."""

import json
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

NODES, CPUS = 1000, 20  # So that the containers, of 1 CPU each, fill half of the cluster.
CONTAINERS, ARRAY = 10_000, 1000
CLIENTS, MANY_CLIENTS = 8, 128
SAMPLES = 200
PAUSE = 1.1  # Before room is freed: past the back-off of a pod that kube-scheduler could not place.


class Client:
    """HTTP on a connection that is kept. It does little, since it shares the machine."""

    def __init__(self, connection, headers=""):
        self._connection, self._headers = connection, headers
        self._file = connection.makefile("rb")

    @classmethod
    def unix(cls, path):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(path))
        return cls(connection)

    def call(self, method, path, body=None):
        return b"".join(self.stream(method, path, body))

    def stream(self, method, path, body=None):
        data = b"" if body is None else json.dumps(body).encode()
        head = f"{method} {path} HTTP/1.1\r\nHost: x\r\n{self._headers}"
        head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        self._connection.sendall(head.encode() + data)
        status, length = int(self._file.readline().split()[1]), 0
        while (line := self._file.readline().lower()).strip():
            if line.startswith(b"content-length:"):
                length = int(line[15:])
            elif line.startswith(b"transfer-encoding:"):
                length = None
        body = self._chunks() if length is None else [self._file.read(length)]
        if status >= 300:
            raise ConnectionError(f"{method} {path}: {status} {b''.join(body)[:500]}")
        return body

    def lines(self, method, path):
        """Asks at once."""
        return _lines(self.stream(method, path))

    def _chunks(self):
        while size := int(self._file.readline() or b"0", 16):
            yield self._file.read(size + 2)[:-2]
        self._file.readline()

    def close(self):
        self._file.close()
        self._connection.close()


def _lines(chunks):
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines


def from_clients(connect, work, count, clients=CLIENTS):
    """Call `work` with a client and each number."""

    def share(first):
        client = connect()
        for number in range(first, count, clients):
            work(client, number)
        client.close()

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(share, range(clients)))


def timed(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def spread(seconds):
    """The median and the 99th percentile, in milliseconds."""
    return [
        1000 * statistics.median(seconds),
        1000 * statistics.quantiles(seconds, n=100, method="inclusive")[98],
    ]
