"""What `stower logs` prints."""

from collections.abc import Mapping

from stower.cli.base.terminal import copy_output, write_output
from stower.common.api.client import container_path
from stower.common.api.output import MemberLogs, read_logs
from stower.common.api.reconnecting import Connection
from stower.common.api.results import find_job
from stower.common.text.units import printable


def print_logs(
    connection: Connection, name: str, query: Mapping[str, object], only_failed: bool
) -> None:
    job, query = find_job(connection, name), {**query, "explain": 1}
    if job.kind == "container" and not only_failed:
        _print_container(connection, job.key, query)
        return
    for lines in MemberLogs(connection, name, **query, failed=int(only_failed)):
        prefix = f"{printable(lines.name)} | ".encode()
        text = lines.data.removesuffix(b"\n").replace(b"\n", b"\n" + prefix)
        write_output(lines.stream, prefix + text + b"\n")


def _print_container(
    connection: Connection, container_id: str, query: Mapping[str, object]
) -> None:
    if query["follow"]:
        for stream, data in read_logs(connection, container_id, **query):
            write_output(stream, data)
    else:  # A node that is away is reported at once.
        path = container_path(container_id, "logs")
        copy_output(connection.api.open("GET", path, stdout=1, stderr=1, mark_end=1, **query))
