"""What would help a container that waits."""

import math
from collections.abc import Callable, Iterator

from stower.common.text.units import show_bytes, show_milli, show_seconds
from stower.framework.core.container import Container
from stower.framework.core.placement.filters import Obstacle
from stower.framework.core.placement.planner import Planner
from stower.framework.core.placement.queue import Line
from stower.framework.core.placement.quotas import OverQuota
from stower.framework.core.placement.reasons import Finding, Survey

_REMEDIES = {
    Obstacle.UNREACHABLE: "bringing {node} back",
    Obstacle.DRAINING: "stower drain --undo {node}",
    Obstacle.NO_IMAGE: "bringing back a node that has the image, or loading the image again",
    Obstacle.COPY_FAILED: "mending what keeps the engine of {node} from loading the image",
    Obstacle.RUNTIME_DOWN: "starting the engine of {node}",
    Obstacle.DISK: "a smaller volume, or removing volumes from {node}",
    Obstacle.PORT: "another host port, or stopping what has this one on {node}",
}


def advice(
    line: Line,
    container: Container,
    survey: Survey,
    over: OverQuota | None,
    is_behind: bool,
    planner: Planner,
    now: float,
) -> Iterator[str]:
    if line.gang and line.missing:
        yield f"starting {line.missing} more with stower.gang={line.gang.name}:{line.gang.size}"
    elif over is not None and not over.excess:
        yield "the end of another supervisor, or a larger supervisor_fraction"
    elif over is not None:
        yield f"the end of other containers of {line.user}, or a larger quota"
    else:
        for finding in survey.causes:
            yield from _remedies(finding, line, container, survey, planner, now)
        if is_behind:
            highest = max(each.priority for each in planner.queue)
            leave = ", if the operator allows you one" if container.spec.confined else ""
            yield f"a priority above {highest}, which would put it first{leave}"


def _remedies(
    finding: Finding, line: Line, container: Container, survey: Survey, planner: Planner, now: float
) -> Iterator[str]:
    found, account, most = finding.obstacle, finding.accounts[0], finding.most_free
    need, node = survey.need.on(account), account.name
    if found in _REMEDIES:
        yield _REMEDIES[found].format(node=node)
    elif found is Obstacle.HOLD:
        hold = planner.holds.barring(line, container, need, account)
        left = (
            planner.holds.due(hold.line) - now - container.spec.longest_stop if hold else math.inf
        )
        if planner.policy.backfill and 1 <= left < math.inf:
            yield f"a time limit under {show_seconds(math.floor(left))}, to use {node} meanwhile"
    elif found in (Obstacle.CONSTRAINT, Obstacle.AFFINITY):
        fitting = (each for each in finding.accounts if each.book.fits(need.resources))
        if roomy := next(fitting, None):
            yield f"making the {found.value} soft, with ~ after == or !=: {roomy.name} has room"
    elif found is Obstacle.GPUS:
        yield _lack(node, need.resources.milli_gpus, most, lambda n: f"{show_milli(n)} GPU")
    elif found is Obstacle.CPUS:
        yield _lack(node, need.resources.milli_cpus, most, lambda n: f"{show_milli(n)} CPU")
    elif found is Obstacle.MEMORY:
        yield _lack(node, need.resources.memory, most, show_bytes)


def _lack(node: str, asked: int, free: int, show: Callable[[int], str]) -> str:
    less = f", or asking for {show(free)} or less" if free else ""
    return f"{show(asked - free)} more coming free on {node}{less}"
