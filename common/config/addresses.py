"""TCP addresses. Wherever an address is accepted, so is a list with commas."""

import re
from typing import NamedTuple

from stower.common.errors import StowerError

DOCKER_PORT, MASTER_PORT = 2376, 5050
_ADDRESS = (
    r"(?:tcp://)?(?:\[([0-9a-f:.]{2,45})\]|([a-z0-9_][a-z0-9_.-]{0,252}))(?::([0-9]{1,5}))?/?"
)


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_tcp(address: str) -> bool:
    return address.lower().startswith("tcp://") or "/" not in address


def endpoints(text: str, default_port: int) -> list[Endpoint]:
    found = []
    for part in re.findall(r"[^,;\s]+", text.lower()) or [""]:
        match = re.fullmatch(
            _ADDRESS, f"[{part}]" if re.fullmatch("[0-9a-f]*(:[0-9a-f.]*){2,}", part) else part
        )
        if not match or (match[3] and not 0 < int(match[3]) < 65536):
            raise StowerError(f"{part[:80]!r} is not an address such as HOST or tcp://HOST:PORT")
        found.append(Endpoint(match[1] or match[2], int(match[3] or default_port)))
    return list(dict.fromkeys(found))


def hosts(text: str) -> tuple[str, ...]:
    found = endpoints(text, 0)
    if with_port := next((each for each in found if each.port), None):
        raise StowerError(f"give {with_port.host} alone; `port` and `master_port` set the ports")
    return tuple(each.host for each in found)
