"""`stower dashboard`: a proxy through which a browser reaches the framework's pages.

A browser can open no Unix socket and has no certificate. So the proxy listens on loopback, and
passes on the dashboard's reads under the identity of whoever runs it. Every user of this machine
can reach that port, so each path begins with a token. A cookie would be sent to other ports too.
"""

import contextlib
import hmac
import http.server
import json
import os
import re
import secrets
import signal
import socket
import sys
import threading
import time
import webbrowser

from stower.cli.base.connection import add_host_option, chosen_api
from stower.cli.base.parser import Parser, checked
from stower.common.api.client import Api, ApiError, Reply
from stower.common.errors import StowerError
from stower.common.text.units import parse_int

TICKET_SECONDS = 15
_READS = re.compile(
    r"(/dashboard/[\w/%.-]*|/stower/v1/(offers|shares|pool)|/containers/[0-9a-f]{64}/logs)(\?[!-~]*)?",
    re.ASCII,
)
_PASSED_ON = ("content-type", "content-security-policy")
_ALWAYS = {
    "cache-control": "no-store",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}


def dashboard(parser: Parser, argv: list[str]) -> None:
    parser.epilog = "It prints an address, which is good until Ctrl-C. The page changes nothing."
    port = checked(lambda text: parse_int(text, 0, 65535))
    parser.add_argument("--port", type=port, default=0, help="on 127.0.0.1 (default: any free one)")
    parser.add_argument("--no-open", action="store_true", help="do not start a browser")
    add_host_option(parser)
    args = parser.parse(argv)
    api = chosen_api(args)
    api.call("GET", "/dashboard/api/summary")
    try:
        server = _Server(args.port, api)
    except OSError as error:
        raise StowerError(f"cannot listen on 127.0.0.1:{args.port}: {error.strerror}") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with server, contextlib.suppress(KeyboardInterrupt):
        print(server.origin + server.home, flush=True)
        if sys.stdout.isatty():
            print("Whoever has this address sees what you see. Ctrl-C ends it.", file=sys.stderr)
            if not args.no_open and _has_screen():
                ticket = f"{server.origin}/{server.tickets[0]}"
                threading.Thread(target=webbrowser.open, args=[ticket], daemon=True).start()
        server.serve_forever()


def _has_screen() -> bool:
    """Whether a graphical browser can start. A text browser would take over the terminal."""
    return sys.platform != "linux" or bool(
        os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}
    )


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, port: int, api: Api) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.api = api
        self.token = secrets.token_urlsafe(24)
        # Other users can read a browser's arguments, so the browser is started with a one-time
        # ticket instead of the token.
        self.tickets = [secrets.token_urlsafe(24)]
        self.tickets_end = time.monotonic() + TICKET_SECONDS
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.home = f"/{self.token}/dashboard/"


class _Handler(http.server.BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    timeout = 30

    def do_GET(self) -> None:
        server = self.server
        self.close_connection = True
        given, slash, rest = self.path.removeprefix("/").partition("/")
        if _is(given, server.token) and _READS.fullmatch(slash + rest):
            self._relay(slash + rest)
        elif _is(given, server.token) and rest not in ("", "dashboard"):
            self._refuse(404, "the dashboard does not read that")
        elif _is(given, server.token) or self._takes_ticket(given):
            self._begin(303, {"location": server.home, "content-length": "0"})
        else:
            self._refuse(403, "open the address that `stower dashboard` printed")

    def _takes_ticket(self, given: str) -> bool:
        with contextlib.suppress(IndexError):
            in_time = time.monotonic() < self.server.tickets_end
            return (
                in_time and _is(given, self.server.tickets[0]) and bool(self.server.tickets.pop())
            )
        return False

    def _relay(self, target: str) -> None:
        try:
            reply = self.server.api.open_target("GET", target)
        except StowerError as error:
            self._refuse(error.status if isinstance(error, ApiError) else 502, str(error))
            return
        threading.Thread(target=self._end_with_browser, args=[reply], daemon=True).start()
        headers = {
            n: reply.headers[n.encode()].decode() for n in _PASSED_ON if n.encode() in reply.headers
        }
        self._begin(reply.status, headers | {"transfer-encoding": "chunked"})
        # Without the last chunk, the browser sees that the response was cut short.
        with contextlib.suppress(StowerError):
            for data in reply:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
            self.wfile.write(b"0\r\n\r\n")

    def _end_with_browser(self, reply: Reply) -> None:
        """Close the reply when the browser leaves, or a silent log would be followed for ever."""
        with contextlib.suppress(OSError):
            self.connection.settimeout(None)
            self.connection.recv(1)
        with contextlib.suppress(OSError):
            reply.connection.shutdown(socket.SHUT_RDWR)

    def _refuse(self, status: int, message: str) -> None:
        body = json.dumps({"message": message}).encode()
        self._begin(status, {"content-type": "application/json", "content-length": str(len(body))})
        self.wfile.write(body)

    def _begin(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in (headers | _ALWAYS | {"connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # The browser has gone.
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, since the request lines hold the token."""


def _is(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())
