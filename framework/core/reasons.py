"""Says why a container waits, or why it never could run."""

from collections.abc import Callable

from stower.common.protocol import HOST
from stower.common.resources import WHOLE
from stower.common.units import plural, show_bytes, show_milli
from stower.framework.core.filters import Obstacle, obstacle
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.queue import Need

# What is said of one node, and of several.
_PHRASES = {
    Obstacle.NO_RUNTIME: ("has no {runtime} runtime", "have no {runtime} runtime"),
    Obstacle.TOO_SMALL: ("is too small", "are too small"),
    Obstacle.UNREACHABLE: ("is unreachable", "are unreachable"),
    Obstacle.DRAINING: ("is drained", "are drained"),
    Obstacle.FAILED_IT: ("failed to start it", "failed to start it"),
    Obstacle.NO_IMAGE: ("lacks the image {image}", "lack the image {image}"),
    Obstacle.NOT_HELD: ("lacks its {held}", "lack its {held}"),
    Obstacle.RUNTIME_DOWN: ("has lost its engine", "have lost their engines"),
    Obstacle.FAILING: ("is failing launches ({failing})", "are failing launches ({failing})"),
    Obstacle.PORT: ("has port {port} taken", "have port {port} taken"),
    Obstacle.DEVICE: ("has the GPUs taken that it was created with",) * 2,
    Obstacle.WITHHELD: ("is offered to another framework", "are offered to other frameworks"),
}


def why_waiting(need: Need, ledger: Ledger) -> str:
    if not ledger.connected:
        return "the master is unreachable"
    if need.waits:
        return need.waits
    accounts = [ledger.account(need.node)] if need.node else [a for _, a in ledger.nodes()]
    if not accounts:
        return "no node has joined"
    ruled_out: dict[Obstacle | None, list[Account]] = {}
    for account in accounts:
        ruled_out.setdefault(obstacle(need, account), []).append(account)
    # The later an obstacle comes, the nearer its nodes are to being of use.
    causes = [
        _cause(need, each, ruled_out[each]) for each in reversed(Obstacle) if each in ruled_out
    ]
    prefix = f"{need.tied_by} on {need.node}; " if need.node else ""
    return prefix + ("; ".join(causes) or "about to be placed")


def _cause(need: Need, found: Obstacle, accounts: list[Account]) -> str:
    asked = need.resources
    if found is Obstacle.CPUS:
        return _shortage(accounts, asked.milli_cpus, " CPU", show_milli, _free_cpus)
    if found is Obstacle.MEMORY:
        return _shortage(accounts, asked.memory, " of memory", show_bytes, _free_memory)
    if found is Obstacle.GPUS:
        return _shortage(accounts, asked.milli_gpus, " GPU", show_milli, _free_gpus)
    first, several = accounts[0], len(accounts) > 1
    phrase = _PHRASES[found][several].format(
        runtime=need.runtime,
        failing=first.last_failure,
        port=first.book.taken_port(need.ports),
        image=need.local_image,
        held=" or ".join(" ".join(key) for key in need.must_hold),
    )
    return f"{plural(len(accounts), 'node') if several else first.name} {phrase}"


def _shortage(
    accounts: list[Account],
    asked: int,
    unit: str,
    show: Callable[[int], str],
    free: Callable[[Account], int],
) -> str:
    best = max(accounts, key=free)
    if len(accounts) == 1:
        return f"needs {show(asked)}{unit}, {best.name} has {show(free(best))} free"
    return f"needs {show(asked)}{unit}, {len(accounts)} nodes have at most {show(free(best))} free"


def _free_cpus(account: Account) -> int:
    return account.book.free.milli_cpus


def _free_memory(account: Account) -> int:
    return account.book.free.memory


def _free_gpus(account: Account) -> int:
    return min(account.book.free.milli_gpus, WHOLE * len(account.book.free_devices()))


def why_never(need: Need, ledger: Ledger) -> str | None:
    """Why no node could hold it even if empty. Until there are nodes, nothing is hopeless."""
    accounts = [ledger.account(need.node)] if need.node else ledger.accounts.values()
    if not ledger.complete or any(
        a.node and need.runtime in a.node.runtimes and a.node.capacity.covers(need.resources)
        for a in accounts
    ):
        return None
    if not (nodes := [account.node for account in accounts if account.node]):
        return None
    able = [node for node in nodes if need.runtime in node.runtimes]
    if not able and need.runtime == HOST:
        return "no node runs the image 'host': start an executor with --allow-host"
    if not able:
        return "no node has a Docker engine; only the image 'host' runs without one"
    # The largest in what is lacking: the node on which the request's worst share is least.
    largest = min(able, key=lambda node: _overshoot(need, node.capacity.amounts()))
    which = "its node" if need.node else "the largest node"
    return (
        f"no node can ever fit {need.resources}: {which}, {largest.name}, has {largest.capacity}. "
        "Ask for less, or add a larger node."
    )


def _overshoot(need: Need, capacity: tuple[int, int, int]) -> list[float]:
    pairs = zip(need.resources.amounts(), capacity, strict=True)
    return sorted((asked / max(have, 1) for asked, have in pairs), reverse=True)
