"""A classic build on a user's network, or on a container's. It runs on the node that has that."""

from typing import NamedTuple

from stower.common.docker.networks import is_user_network
from stower.common.http.exchange import HttpError, Request
from stower.framework.api.docker import networks, relay
from stower.framework.api.docker.shared import Found
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate import permissions


class BuildNetwork(NamedTuple):
    mode: str  # An engine knows the network by this name.
    nodes: list[str]  # The build must run on one of these, or anywhere if there are none.
    found: Found | None = None  # This is set for a network that a user has created.


def find(context: RequestContext, request: Request) -> BuildNetwork:
    """Look up the value of `--network` among what the caller may use."""
    mode = request.text("networkmode")
    if mode.startswith("container:"):
        container = context.find(mode.removeprefix("container:"))
        relay.refuse_host(container, "networks")
        relay.require_running(container)
        return BuildNetwork(f"container:{container.definition.key}", [container.status.node])
    if is_user_network(mode):
        found = networks.find(context, mode)
        if is_user_network(mode := found.name):  # An id may stand for a predefined network.
            return BuildNetwork(mode, found.nodes, found)
    if mode == "host":
        permissions.require("host-namespaces", "build --network host", context.allowed)
    return BuildNetwork(mode, [])


def node_of(context: RequestContext, network: BuildNetwork) -> str:
    for node in network.nodes:
        if context.queries.nodes.has_engine(node):
            return node
    raise HttpError(503, f"node {network.nodes[0]} has the build's network, and is unreachable")


async def provide(context: RequestContext, request: Request, node: str) -> None:
    """Name the network in the request as its node does, and make it there if it is new."""
    network = find(context, request)
    if network.nodes and node not in network.nodes:
        raise HttpError(409, f"the build's network has just gone to {network.nodes[0]}; try again")
    if network.found:
        await networks.provide(context, network.found, node)
        await context.nodes.refresh(node)  # From now on the network draws its containers there.
    request.query["networkmode"] = [network.mode]
