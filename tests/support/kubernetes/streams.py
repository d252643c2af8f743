"""A kubelet's logs, attach and exec. The API server speaks SPDY to it, whatever its client does."""

import contextlib
import json
import os
import select
import ssl
import struct
import subprocess
import threading
import zlib
from urllib.parse import parse_qs, urlsplit

from tests.support.serving import Server
from tests.support.workload import Workload

_SYN_STREAM, _SYN_REPLY, _PING, _FIN = 1, 2, 6, 1


class Piped(Workload):
    def __init__(self, argv, env, stdin):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        super().__init__(argv, env, stdin=subprocess.PIPE if stdin else subprocess.DEVNULL, **pipes)
        self.env = env
        self.output = []  # Pairs of a stream's name and data.
        self._open = 2
        self._changed = threading.Condition()
        for name in pipes:
            threading.Thread(target=self._collect, args=[name], daemon=True).start()

    def follow(self, at, seconds=None):
        """The output from there on, and whether more may come."""
        with self._changed:
            self._changed.wait_for(lambda: len(self.output) > at or not self._open, seconds)
            return self.output[at:], bool(self._open)

    def _collect(self, name):
        with getattr(self.process, name) as pipe:
            while data := os.read(pipe.fileno(), 1 << 16):
                with self._changed:
                    self.output.append((name, data))
                    self._changed.notify_all()
        with self._changed:
            self._open -= 1
            self._changed.notify_all()


class StreamServer(Server):
    def __init__(self, folder, find):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(folder / "certs/apiserver.crt", folder / "certs/apiserver.key")
        super().__init__(self._serve, tls)
        self._find = find

    def _serve(self, request):
        url = urlsplit(request.path)
        _, action, _, pod, _ = url.path.split("/")
        query, found = parse_qs(url.query), self._find(pod)
        if found is None or (found.ended and action != "containerLogs"):
            request.answer(404, b"container not found")
        elif action == "containerLogs":
            _logs(request, found.process, query)
        elif action == "attach":
            at = len(found.process.output)
            _Session(request, query).converse(found.process, at)
        else:
            session = _Session(request, query)
            try:
                process = Piped(query["command"], found.process.env, "input" in query)
            except OSError:
                session.end({"status": "Failure", "message": "executable file not found in $PATH"})
            else:
                session.converse(process, 0)


def _logs(request, process, query):
    request.begin(200, Transfer_Encoding="chunked")
    at, more = len(before := list(process.output)), "follow" in query
    lines = b"".join(data for _, data in before).splitlines(keepends=True)
    data = b"".join(lines[max(len(lines) - int(query.get("tailLines", [len(lines)])[0]), 0) :])
    while data or more:
        if data:
            request.chunk(data)
        pieces, more = process.follow(at) if more else ([], False)
        at, data = at + len(pieces), b"".join(piece for _, piece in pieces)
    request.chunk(b"")


class _Session:
    """Streams are told apart by the order in which they are opened, so no header is unpacked."""

    def __init__(self, request, query):
        request.close_connection = True
        headers = {"Connection": "Upgrade", "Upgrade": "SPDY/3.1"}
        request.begin(101, X_Stream_Protocol_Version="v4.channel.k8s.io", **headers)
        self._socket, packer = request.connection, zlib.compressobj()
        asked = {"stdin": "input", "stdout": "output", "stderr": "error", "resize": "tty"}
        self._ids = {}
        for name in ("status", *(name for name, flag in asked.items() if flag in query)):
            word, _, data = self._read()
            assert word & 0xFFFF == _SYN_STREAM
            self._ids[name] = int.from_bytes(data[:4])
            no_headers = packer.compress(bytes(4)) + packer.flush(zlib.Z_SYNC_FLUSH)
            self._write(0x80030000 | _SYN_REPLY, 0, data[:4] + no_headers)

    def converse(self, workload, at):
        more, process = True, workload.process
        while more:
            while self._socket.pending() or select.select([self._socket], [], [], 0)[0]:
                word, flags, data = self._read()
                if word == 0x80030000 | _PING:
                    self._write(word, 0, data)
                elif word == self._ids.get("stdin"):
                    with contextlib.suppress(OSError, ValueError):
                        process.stdin.write(data)
                    if flags & _FIN:
                        process.stdin.close()
            pieces, more = workload.follow(at, 0.01)
            at += len(pieces)
            for name, data in pieces:
                if stream := self._ids.get("stdout" if "resize" in self._ids else name):
                    self._write(stream, 0, data)
        cause = {"reason": "ExitCode", "message": str(code := abs(process.wait()))}
        failure = {"status": "Failure", "reason": "NonZeroExitCode", "details": {"causes": [cause]}}
        self.end(failure if code else {"status": "Success"})

    def end(self, status):
        self._write(self._ids["status"], 0, json.dumps(status).encode())
        for stream in self._ids.values():
            self._write(stream, _FIN, b"")
        while self._socket.recv(1 << 16):  # Closing first would reset what it has yet to read.
            pass

    def _read(self):
        word, sizes = struct.unpack(">II", self._exactly(8))
        return word, sizes >> 24, self._exactly(sizes & 0xFFFFFF)

    def _exactly(self, size):
        data = b""
        while len(data) < size:
            if not (piece := self._socket.recv(size - len(data))):
                raise ConnectionError
            data += piece
        return data

    def _write(self, word, flags, data):
        self._socket.sendall(struct.pack(">II", word, flags << 24 | len(data)) + data)
