"""Where a pool's machines come from. docs/pool.md says how to write another provider."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from stower.common.config.settings import MachineType
from stower.common.errors import StowerError, unknown
from stower.framework.core.model.provider_calls import Checked, Failure, Instance

__all__ = ["Checked", "Failure", "Instance", "Order", "Provider", "ProviderError", "Setup"]

_BUILT_IN = {
    "local": "stower.framework.providers.local:LocalProvider",
    "ec2": "stower.framework.providers.ec2:Ec2Provider",
}


@dataclass(frozen=True, slots=True)
class Setup:
    cluster: str  # Tag each machine with this, and touch none that lacks the tag.
    options: Mapping[str, str]
    types: Mapping[str, MachineType]
    runtimes: tuple[str, ...]  # The runtimes that the machines' executors are told to have.
    folder: Path  # The framework's folder.
    socket: str  # The master's Unix socket, or "" if it is reached only on TCP.
    masters: str  # The addresses for `--join`, or "" if the cluster is not on TCP.


@dataclass(frozen=True, slots=True)
class Order:
    name: str  # The name of the machine's node. It is never used for another machine.
    type: str
    zone: str
    again: bool  # An earlier call with this name may have worked.
    # The arguments for `stower executor`: the node's name, size, labels and settings.
    arguments: Sequence[str]
    # A join token for a node of this name, or "" if the cluster is not on TCP.
    token: str = field(repr=False)


class ProviderError(StowerError):
    def __init__(
        self, failure: Failure, message: str, *, zonal: bool = False, also: Sequence[str] = ()
    ) -> None:
        super().__init__(message)
        self.failure = failure
        self.zonal = zonal
        self.also = tuple(also)


class Provider(Protocol):
    """Built from a Setup. Its methods run in a thread, may block, and do not retry."""

    def check(self) -> Checked:
        """Check the setup. This is called before any other method, until it succeeds."""

    def create(self, order: Order) -> str:
        """Return the machine's id. A second call with the same name must not make another."""

    def list(self) -> Sequence[Instance]:
        """Return the cluster's machines that are not being destroyed. The list may lag behind."""

    def destroy(self, id: str) -> None:
        """Destroy a machine. It is no error if there is no such machine."""


def load(name: str, setup: Setup) -> Provider:
    module, colon, kind = _BUILT_IN.get(name.lower(), name).partition(":")
    if not colon:
        raise StowerError(f"pool: {unknown('provider', name, [*_BUILT_IN, 'MODULE:CLASS'], True)}")
    try:
        factory = getattr(importlib.import_module(module), kind)
    except (ImportError, AttributeError, ValueError) as error:
        extra = "; install Stower with its extra, as '.[ec2]'" if name.lower() == "ec2" else ""
        raise StowerError(f"pool: cannot load the provider {name}: {error}{extra}") from None
    provider: Provider = factory(setup)
    return provider
