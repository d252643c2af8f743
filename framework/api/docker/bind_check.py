"""Refuses at `create`, as an engine does, a container whose binds no node could make."""

import contextlib
from typing import Any

import msgspec

from stower.common.docker.mounts import BIND_CHECK_PATH
from stower.common.errors import StowerError
from stower.common.http.exchange import HttpError, Request
from stower.common.runtime.waiting import each_of, within
from stower.framework.api.server.request_context import RequestContext
from stower.framework.core.model.spec import Spec
from stower.framework.drivers.abilities import Feature

_SECONDS = 5.0  # If the nodes take longer to answer, the container's launch finds out.
_NODES_AT_A_TIME = 16


async def check_binds(context: RequestContext, spec: Spec, host: dict[str, Any]) -> None:
    """Raise if every node that is there says that it cannot make the binds."""
    # An engine makes the source of a `-v` that is missing, so only those of `--mount` matter.
    mounts = [each for each in host.get("Mounts") or () if each.get("Type") == "bind"]
    if not (mounts or spec.shared_data) or not context.abilities.has(Feature.SHARED_DATA):
        return
    if spec.dependencies or spec.not_before:  # An earlier step may yet make the path.
        return
    nodes = context.nodes.engines()
    if spec.shared_data:  # Placement looks for a node that has the data, and can wait for one.
        if context.queries.nodes.may_gain_nodes():
            return
        nodes = [each for each in nodes if context.queries.nodes.mounts_data(each)]
    question = {"shared_data": msgspec.to_builtins(spec.shared_data), "mounts": mounts}
    with contextlib.suppress(TimeoutError):
        asking = _objection_of_all(context, nodes, question)
        if objection := await within(context.reactor, _SECONDS, asking):
            raise StowerError(objection)


async def _objection_of_all(context: RequestContext, nodes: list[str], question: object) -> str:
    """Return the first node's objection if every node has one, and otherwise nothing."""
    objections: list[str] = []

    async def ask(node: str) -> None:
        if all(objections):
            try:
                request = Request.of("POST", BIND_CHECK_PATH, question)
                objections.append(await context.nodes.call(node, request))
            except (HttpError, ConnectionError):
                objections.append("")

    await each_of(ask, nodes[:1], 1)  # The first node nearly always has the paths.
    await each_of(ask, nodes[1:], _NODES_AT_A_TIME)
    return objections[0] if objections and all(objections) else ""
