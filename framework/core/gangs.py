"""Starts a gang whole or not at all.

Its members are launched gated, each on its own offer: their nodes book the room and make the
containers, and start nothing. Once all stand at the gate it is opened. If one drops out before
that, the others are called off, and the gang waits in its old place.
"""

from collections.abc import Iterable

from stower.common.model.protocol import Kill, Proceed
from stower.common.runtime.step import Context
from stower.framework.core.container import Container, Phase
from stower.framework.core.lifecycle import Lifecycle
from stower.framework.core.model.events import Effect
from stower.framework.core.placement.chooser import Seat
from stower.framework.core.placement.planner import Planner
from stower.framework.core.registry import Registry


class Gangs:
    def __init__(
        self, context: Context[Effect], registry: Registry, lifecycle: Lifecycle, planner: Planner
    ) -> None:
        self._context = context
        self._registry = registry
        self._lifecycle = lifecycle
        self._planner = planner
        self._musters: dict[str, list[Container]] = {}
        for container in registry:
            if container.status.muster:
                self._musters.setdefault(container.status.muster, []).append(container)
        self._count = 0

    def advance(self) -> bool:
        """Return whether anything was called off, which may have freed room."""
        planned, self._planner.gangs = self._planner.gangs, []
        for seats in planned:
            self._muster(seats)
        called_off = False
        for name in list(self._musters):
            called_off |= self._advance(name)
        self._lifecycle.failed_starts.clear()
        return called_off

    def _muster(self, seats: list[Seat]) -> None:
        seats = sorted(seats, key=lambda seat: _seniority(seat.container))
        self._count += 1
        name = f"{seats[0].container.id[:12]}.{self._context.now:.3f}.{self._count}"
        self._musters[name] = [seat.container for seat in seats]
        nodes = [seat.account.node for seat in seats if seat.account.node]
        shared = (
            f"STOWER_GANG_SIZE={len(seats)}",
            f"STOWER_GANG_HOSTS={','.join(node.address or node.name for node in nodes)}",
        )
        for rank, container in enumerate(self._musters[name]):
            container.gang_env, container.at_gate = (f"STOWER_RANK={rank}", *shared), False
            self._registry.change(container, muster=name, released=False)

    def _advance(self, name: str) -> bool:
        members = [each for each in self._musters[name] if each.status.muster == name]
        failed = next((each for each in members if each in self._lifecycle.failed_starts), None)
        if failed is not None:
            self._fail(members, f"{failed.name} of its gang did not start: {failed.status.error}")
        elif any(each.status.released for each in members):
            if self._let_through(members):
                return False
        elif not self._is_whole(members):
            self._call_off(members)
        else:
            if all(each.status.phase is Phase.LAUNCHING and each.at_gate for each in members):
                for each in members:
                    self._registry.change(each, released=True)
                self._let_through(members)
            return False
        del self._musters[name]
        for each in members:
            if self._registry.has(each):
                self._registry.change(each, muster="", released=False)
        return True

    def _is_whole(self, members: list[Container]) -> bool:
        gang = members[0].spec.gang if members else None
        return gang is not None and gang.size == sum(
            each in self._planner.plans or (each.status.phase is Phase.LAUNCHING and each.wanted)
            for each in members
        )

    def _let_through(self, members: list[Container]) -> bool:
        """Return whether any has yet to start."""
        starting = [each for each in members if each.status.phase is Phase.LAUNCHING]
        for each in starting:
            if each.at_gate:
                each.at_gate = False
                self._context.emit(Proceed(each.status.task))
        return bool(starting)

    def _call_off(self, members: Iterable[Container]) -> None:
        for each in members:
            if each in self._planner.plans:
                self._planner.reconsider(each)
            elif each.status.phase is Phase.LAUNCHING and each.status.kill is None:
                kill = Kill(each.status.node, each.status.task)
                self._registry.change(each, kill=kill)
                self._context.emit(kill)

    def _fail(self, members: Iterable[Container], message: str) -> None:
        for each in members:
            if each.status.phase is Phase.QUEUED:
                self._lifecycle.fail_start(each, message)
            elif each.wanted and each.status.task:
                self._lifecycle.cut_short(each, message)


def _seniority(container: Container) -> tuple[float, int, str]:
    return (container.definition.created_at, container.spec.index, container.name)
