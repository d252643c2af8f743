"""A provider that has every type, answers at once, and whose machines boot in a fixed time."""

from collections.abc import Callable

from msgspec.structs import replace

from stower.common.protocol import DOCKER, Node
from stower.common.settings import PoolSettings
from stower.framework.core.pool import calls
from stower.framework.core.pool.types import node_of


class Cloud:
    def __init__(
        self, settings: PoolSettings, boot: Callable[[Node], object], halt: Callable[[str], object]
    ) -> None:
        self._settings = settings
        self._boot = boot
        self._halt = halt
        self.instances: dict[str, calls.Instance] = {}
        self.peak = 0

    def answer(self, call: calls.ProviderCall) -> calls.ProviderAnswer:
        match call:
            case calls.Check():
                return calls.Checked((DOCKER,))
            case calls.List():
                return calls.Listed(tuple(self.instances.values()))
            case calls.Create(name=name):
                self.instances[name] = calls.Instance(name, name, call.type)
                self.peak = max(self.peak, len(self.instances))
                node = node_of(call.type, self._settings.types[call.type])
                self._boot(replace(node, name=name, instance="-", runtimes=(DOCKER,)))
                return calls.Created(name)
            case calls.Destroy():
                del self.instances[call.id]
                self._halt(call.id)
                return calls.Destroyed()
