"""A blocking client of the framework's API, on the standard library so that it imports fast."""

import contextlib
import http.client
import json
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from stower.common.errors import StowerError
from stower.common.images import full_name
from stower.common.paths import default_dir, socket_path


class ApiError(StowerError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def address_in(folder: Path, name: str = "docker.sock") -> str:
    return f"unix://{socket_path(str(folder.absolute() / name))}"


def chosen_dir(given: Path | None) -> Path:
    return Path(given or os.environ.get("STOWER_DIR") or default_dir()).expanduser()


def container_path(reference: str, action: str = "") -> str:
    return f"/containers/{quote(reference, safe='')}{'/' if action else ''}{action}"


def array_path(name: str, action: str = "") -> str:
    return f"/stower/v1/arrays/{quote(name, safe='')}{'/' if action else ''}{action}"


def why_path(name: str) -> str:
    return f"/stower/v1/why/{quote(name, safe='')}"


class Api:
    def __init__(self, address: str, timeout: float | None = None) -> None:
        self.address = address
        self._timeout = timeout
        self._path = socket_path(address)

    @classmethod
    def find(cls, host: str | None = None, folder: Path | None = None) -> "Api":
        if host or (not folder and os.environ.get("STOWER_HOST")):
            return cls(host or os.environ["STOWER_HOST"])
        docker_host = os.environ.get("DOCKER_HOST", "")
        open_choice = not folder and "STOWER_DIR" not in os.environ
        # DOCKER_HOST may as well name a plain engine.
        if open_choice and docker_host.startswith("unix://") and cls(docker_host, 2)._is_stower():
            return cls(docker_host)
        return cls(address_in(chosen_dir(folder)))

    @property
    def folder(self) -> Path:
        return Path(self._path).resolve().parent

    def _is_stower(self) -> bool:
        if Path(self._path).with_name("framework.db").exists():  # Even if it is down now.
            return True
        with contextlib.suppress(StowerError):
            return self.open("GET", "/_ping").status == 200
        return False

    def call(self, method: str, path: str, body: object = None, **query: object) -> Any:
        data = b"".join(self.read(self.open(method, path, body, **query)))
        return json.loads(data) if data else None

    def call_with_image(
        self,
        path: str,
        config: dict[str, Any],
        say: Callable[[str], object],
        **query: object,
    ) -> Any:
        """Post a container's config, and pull its image if that is missing.

        Without credentials. After a `docker pull` with them, the cluster has the image.
        """
        try:
            return self.call("POST", path, config, **query)
        except ApiError as error:
            if error.status != 404 or "No such image" not in str(error):
                raise
        image = config["Image"]
        for message in self.lines(self.open("POST", "/images/create", fromImage=full_name(image))):
            if "error" in message:
                raise StowerError(f"cannot pull {image}: {message['error']}")
            if not message.get("progressDetail"):
                say(": ".join(filter(None, (message.get("id"), message.get("status")))))
        return self.call("POST", path, config, **query)

    def open(
        self, method: str, path: str, body: object = None, **query: object
    ) -> http.client.HTTPResponse:
        """Return once the response's head has arrived."""
        with self._connect() as connection:
            return self._exchange(connection, method, path, body, query, "Connection: close")

    def upgrade(self, path: str, body: object = None, **query: object) -> socket.socket:
        """Return the raw two-way stream of an attach or exec."""
        connection = self._connect()
        self._exchange(connection, "POST", path, body, query, "Connection: Upgrade\r\nUpgrade: tcp")
        return connection

    def read(self, response: http.client.HTTPResponse) -> Iterator[bytes]:
        with self._errors(), response:
            while data := response.read1(1 << 20):
                yield data

    def lines(self, response: http.client.HTTPResponse) -> Iterator[Any]:
        rest = b""
        for data in self.read(response):
            *lines, rest = (rest + data).split(b"\n")
            yield from map(json.loads, filter(bytes.strip, lines))

    def _connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(self._timeout)
        try:
            connection.connect(self._path)
        except OSError as error:
            connection.close()
            if isinstance(error, FileNotFoundError | ConnectionRefusedError):
                raise StowerError(
                    f"no cluster is running at {self.address}; start one with `stower up -d`, "
                    "or name yours with --dir or STOWER_HOST"
                ) from None
            raise StowerError(f"cannot reach {self.address}: {error.strerror or error}") from None
        return connection

    def _exchange(
        self,
        connection: socket.socket,
        method: str,
        path: str,
        body: object,
        query: dict[str, object],
        headers: str,
    ) -> http.client.HTTPResponse:
        data = b"" if body is None else json.dumps(body).encode()
        given = {name: value for name, value in query.items() if value not in (None, "")}
        arguments = urlencode(given, errors="replace")
        head = (
            f"{method} {path}?{arguments} HTTP/1.1\r\nHost: stower\r\n{headers}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        )
        with self._errors():
            with contextlib.suppress(BrokenPipeError):  # A refusal may come before the end.
                connection.sendall(head.encode() + data)
            response = http.client.HTTPResponse(connection, method=method)
            if "Upgrade" in headers:  # A buffer would swallow the start of the raw stream.
                response.fp.close()
                response.fp = connection.makefile("rb", buffering=1)
            response.begin()
            if not response.getheader("Server", "").startswith("Stower"):
                raise StowerError(f"{self.address} is not a Stower cluster")
            if response.status >= 400:
                raise ApiError(response.status, json.loads(response.read())["message"])
        return response

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, http.client.HTTPException):
            raise StowerError(f"lost the connection to {self.address}") from None
