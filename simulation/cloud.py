"""A provider that has every type, answers at once, and whose machines boot in a fixed time."""

from collections.abc import Callable

from msgspec.structs import replace

from stower.common.config.settings import PoolSettings
from stower.common.model.protocol import DOCKER, Node
from stower.framework.core.model import provider_calls
from stower.framework.core.model.machines import node_of


class Cloud:
    def __init__(
        self, settings: PoolSettings, boot: Callable[[Node], object], halt: Callable[[str], object]
    ) -> None:
        self._settings = settings
        self._boot = boot
        self._halt = halt
        self.instances: dict[str, provider_calls.Instance] = {}
        self.peak = 0

    def answer(self, call: provider_calls.ProviderCall) -> provider_calls.ProviderAnswer:
        match call:
            case provider_calls.Check():
                return provider_calls.Checked((DOCKER,))
            case provider_calls.List():
                return provider_calls.Listed(tuple(self.instances.values()))
            case provider_calls.Create(name=name):
                self.instances[name] = provider_calls.Instance(name, name, call.type)
                self.peak = max(self.peak, len(self.instances))
                node = node_of(call.type, self._settings.types[call.type])
                self._boot(replace(node, name=name, instance="-", runtimes=(DOCKER,)))
                return provider_calls.Created(name)
            case provider_calls.Destroy():
                del self.instances[call.id]
                self._halt(call.id)
                return provider_calls.Destroyed()
