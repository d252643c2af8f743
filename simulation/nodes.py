"""Makes the nodes of a simulation from the rows of a table."""

import re

from stower.common.errors import StowerError
from stower.common.model.protocol import DOCKER, Node, is_name
from stower.common.model.resources import WHOLE, Resources
from stower.common.model.values import replace
from stower.common.text.units import TIB, parse_int
from stower.simulation.amounts import read_bytes, read_milli
from stower.simulation.table import Row, Table

MOST_NODES = 100_000
AMPLE = Resources(1_000_000 * WHOLE, 1024 * TIB)  # A node has this if its table does not say.


def nodes_of(table: Table) -> list[Node]:
    nodes: dict[str, Node] = {}
    for row in table.rows:
        capacity = _capacity(row)
        labels: dict[str, str] = row.get("labels", read_labels, {})
        if "model" in row.cells:
            labels["gpu.model"] = row.cells["model"]
        count = row.number("count", lambda text: parse_int(text, 1, MOST_NODES), 1)
        for number in range(1, count + 1):
            if "name" not in row.cells:
                name = f"node-{len(nodes) + 1}"
            elif count == 1:
                name = row.cells["name"]
            else:
                name = f"{row.cells['name']}-{number}"
            if name in nodes:
                raise row.error("name", f"{name[:80]!r} names an earlier node too")
            if len(nodes) >= MOST_NODES:
                raise row.error("count", f"the limit is {MOST_NODES} nodes")
            site = row.cells.get("site", "")
            node = Node(name, capacity, "-", (DOCKER,), site=site, labels=dict(labels))
            if not is_name(name):
                # A real node could not have this name, so rules find the node by a label instead.
                stand_in = f"row.{row.line}.{number}"
                node = replace(node, name=stand_in, labels=labels | {"node": name})
            nodes[name] = node
    return list(nodes.values())


def _capacity(row: Row) -> Resources:
    for column in ("cpus", "memory"):
        if row.is_blank(column):
            raise row.error(column, "it is empty; give the amount, or delete the row")
    if row.cells.keys().isdisjoint(("cpus", "memory", "gpus")):
        raise row.error("gpus", "it is empty; give the amount, or delete the row")
    return Resources(
        row.number("cpus", read_milli, AMPLE.milli_cpus),
        row.number("memory", read_bytes, AMPLE.memory),
        row.number("gpus", _read_whole_gpus, 0),
    )


def _read_whole_gpus(text: str) -> int:
    milli = read_milli(text)
    if milli % WHOLE or milli > 1024 * WHOLE:
        raise StowerError(f"{text!r} is not a whole number from 0 to 1024")
    return milli


def read_labels(text: str) -> dict[str, str]:
    pairs = [entry.partition("=") for entry in re.split(r"[\s,;]+", text) if entry]
    if not all(key and equals for key, equals, _ in pairs):
        raise StowerError(f"{text[:80]!r} is not labels such as 'disk=ssd rack=3'")
    return {key: value for key, _, value in pairs}
