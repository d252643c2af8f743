"""Submits arrays of containers, and waits for them."""

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Unpack

from tqdm import tqdm

from stower.common.api.client import Api, array_path, container_path, why_path
from stower.common.api.job_flags import JOB_FLAGS, JobKeywords
from stower.common.api.job_labels import merge_labels
from stower.common.docker.frames import read_marked
from stower.common.docker.gpu_requests import parse_gpus
from stower.common.errors import StowerError, unknown
from stower.common.text.units import parse_bytes


@dataclass(frozen=True, slots=True)
class Member:
    """One container of an array, as it was when it was asked for."""

    index: int
    name: str
    id: str
    state: str
    node: str
    exit_code: int | None
    error: str


def _member(row: Mapping[str, Any]) -> Member:
    return Member(*(row[name] for name in Member.__dataclass_fields__))


class Array:
    def __init__(self, api: Api, name: str) -> None:
        self._api = api
        self.name = name

    def members(self) -> list[Member]:
        return list(map(_member, self._api.call("GET", array_path(self.name))))

    def wait(self, progress: bool = False) -> list[Member]:
        """Return when every member has ended, with all of them by index."""
        lines = self._api.lines(self._api.open("POST", array_path(self.name, "wait")))
        count = next(lines)["count"]
        ended = tqdm(lines, self.name, count, unit="", disable=not progress)
        return sorted(map(_member, ended), key=lambda each: each.index)

    def logs(self, index: int, tail: int | None = None) -> bytes:
        """Return a member's standard output and error so far, or their last `tail` lines.

        Raises StowerError if some of that output is missing.
        """
        member = next((each for each in self.members() if each.index == index), None)
        if member is None:
            raise StowerError(f"array {self.name} has no member {index}")
        path = container_path(member.id, "logs")
        response = self._api.open("GET", path, stdout=1, stderr=1, tail=tail, mark_end=1)
        return b"".join(data for _, data in read_marked(response))

    def stop(self) -> None:
        self._api.call("POST", array_path(self.name, "stop"))

    def remove(self, force: bool = False) -> None:
        self._api.call("DELETE", array_path(self.name), force=int(force))


def _option_labels(options: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    flags = {flag.keyword: flag for flag in JOB_FLAGS}
    for keyword, value in options.items():
        if keyword not in flags:
            known = inspect.signature(Cluster.submit).parameters.keys() - {"self", "options"}
            raise unknown("keyword", keyword, [*known, *flags])
        if isinstance(value, list | tuple | set | frozenset):
            if not flags[keyword].is_list:
                raise StowerError(f"{keyword}: give one value, not a {type(value).__name__}")
            for item in value:
                yield flags[keyword].label, _option_text(item)
        elif value is not None:
            yield flags[keyword].label, _option_text(value)


def _option_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}"
    return str(value)


class Cluster:
    """The cluster at `host`, or else the one that the `stower` command would use."""

    def __init__(self, host: str | None = None, certificates: str | Path | None = None) -> None:
        self._api = Api.find(host, certificates=Path(certificates) if certificates else None)

    def submit(
        self,
        image: str,
        command: Sequence[str] = (),
        *,
        count: int = 1,
        name: str | None = None,
        cpus: float = 0,
        memory: int | str = 0,
        gpus: int | str = 0,
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        **options: Unpack[JobKeywords],
    ) -> Array:
        """Create and start `count` containers, each with STOWER_INDEX. This returns at once.

        `options` are the job options of `stower run`, as in `time_limit="2h"`. A value is the
        flag's text, a number, a boolean, a `timedelta`, or a list where the flag may be repeated.
        """
        if isinstance(command, str):
            raise StowerError("command: give a list of words, such as ['sh', '-c', SCRIPT]")
        given = [(key, str(value)) for key, value in (labels or {}).items()]
        given += _option_labels(options)
        config = {
            "Image": image,
            "Cmd": list(command) or None,
            "Env": [f"{key}={value}" for key, value in (env or {}).items()],
            "Labels": merge_labels(given, count),
            "HostConfig": {
                "NanoCpus": round(cpus * 1e9),
                "Memory": parse_bytes(memory) if isinstance(memory, str) else memory,
                "DeviceRequests": [parse_gpus(str(gpus))] if gpus else None,
            },
        }
        created = self._api.call_with_image(
            "/stower/v1/arrays", config, lambda _: None, name=name, count=count
        )
        for warning in created["warnings"]:
            warnings.warn(warning, stacklevel=2)
        return Array(self._api, created["name"])

    def array(self, name: str) -> Array:
        """Return an array that was submitted earlier."""
        return Array(self._api, name)

    def why(self, name: str) -> dict[str, Any]:
        """Return what `stower why --format json` prints."""
        return dict(self._api.call("GET", why_path(name)))
