"""A provider for the simulated cluster. Its machines are the ground truth of what was bought."""

from dataclasses import dataclass

from msgspec.structs import replace

from stower.common.model.protocol import DOCKER
from stower.framework.core.model import provider_calls
from stower.framework.core.model.machines import node_of
from stower.framework.core.model.provider_calls import CallFailed, Failure
from tests.sim.processes import Executor


@dataclass(eq=False)
class Bought:
    id: str
    name: str
    type: str
    zone: str
    at: float
    ended: float | None = None
    doomed: bool = False


class Cloud:
    def __init__(self, world):
        self._world, self._clock = world, world.clock
        self.bought, self.calls = [], []
        self.zones = ()
        self.boot_seconds, self.latency = 10.0, 0.1
        self.lists_late = 0.0  # Its list is as things were so long ago.
        self.quota = None
        self.fails = lambda call: None  # A CallFailed, if the call is to fail and do nothing.
        self.loses_answers = False
        self.delivers = lambda node: node  # None for a machine that never joins.

    def alive(self):
        return [each for each in self.bought if each.ended is None]

    def types(self):
        return sorted(each.type for each in self.alive())

    def times_of(self, kind, **fields):
        made = ((at, call) for at, call in self.calls if isinstance(call, kind))
        return [at for at, c in made if all(getattr(c, k) == v for k, v in fields.items())]

    def call(self, call, deliver):
        """It takes effect whether or not its caller lives to hear of that."""

        def answer():
            answer = self.fails(call) or self._carry_out(call)
            lost = self.loses_answers and not isinstance(answer, CallFailed)
            deliver(CallFailed(Failure.UNKNOWN, "no answer") if lost else answer)

        self.calls.append((self._clock.now, call))
        self._clock.later(self.latency, answer)

    def _carry_out(self, call):
        match call:
            case provider_calls.Check():
                return provider_calls.Checked((DOCKER,), self.zones)
            case provider_calls.List():
                then = self._clock.now - self.lists_late
                seen = (
                    m for m in self.bought if m.at <= then and (m.ended is None or m.ended > then)
                )
                return provider_calls.Listed(
                    tuple(provider_calls.Instance(m.id, m.name, m.type, m.doomed) for m in seen)
                )
            case provider_calls.Destroy():
                for each in self.alive():
                    if each.id == call.id:
                        self.end(each)
                return provider_calls.Destroyed()
        for each in self.bought:
            if (each.name, each.zone) == (call.name, call.zone):  # As EC2: within a zone only.
                return provider_calls.Created(each.id)
        if self.quota is not None and len(self.alive()) >= self.quota:
            return CallFailed(Failure.QUOTA, "InstanceLimitExceeded")
        return provider_calls.Created(self.add(call.name, call.type, call.zone).id)

    def add(self, name, kind, zone="", like=None):
        machine = Bought(f"i-{len(self.bought)}", name, kind, zone, self._clock.now)
        self.bought.append(machine)
        node = node_of(kind, self._world.policy.pool.types[like or kind])
        if node := self.delivers(replace(node, name=name, runtimes=(DOCKER,))):
            executor = self._world.nodes[name] = Executor(self._world, node)
            self._clock.later(self.boot_seconds, executor.start)
        return machine

    def end(self, machine):
        machine.ended = self._clock.now
        if executor := self._world.nodes.get(machine.name):
            executor.crash()
            executor.retire()
            self._world.on_destroyed(machine, executor.engine.running())
            for box in executor.engine.running():
                executor.engine.stop(box, 255)
