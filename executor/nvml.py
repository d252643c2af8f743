"""Lists the machine's NVIDIA cards through NVML."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import pynvml

log = logging.getLogger(__name__)

T = TypeVar("T")


class Card(NamedTuple):
    """One GPU. A field is None if the driver did not report it."""

    number: int  # The card's index, as `nvidia-smi` and engines count.
    uuid: str | None = None
    model: str | None = None
    memory: int | None = None
    minor: int | None = None  # The N of /dev/nvidiaN.
    unusable: str = ""  # Why no container can be given the card.

    @property
    def id(self) -> str:
        """The name for CUDA and engines. They may number cards differently, so a UUID is best."""
        return self.uuid or str(self.number)


def list_cards() -> list[Card]:
    """Return the machine's cards, or an empty list if there is no driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        level = logging.DEBUG if error.value in absent else logging.WARNING
        log.log(level, "no GPUs were found: %s", error)
        return []
    try:
        return [_read_card(number) for number in range(_ask(pynvml.nvmlDeviceGetCount) or 0)]
    finally:
        _ask(pynvml.nvmlShutdown)


def _read_card(number: int) -> Card:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(number)
    except pynvml.NVMLError as error:  # The card is lost, or a cgroup keeps it from this process.
        return Card(number, unusable=f"the driver says: {error}")
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    mig_modes = _ask(pynvml.nvmlDeviceGetMigMode, handle)
    is_partitioned = mig_modes is not None and mig_modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    return Card(
        number,
        uuid=_ask(pynvml.nvmlDeviceGetUUID, handle),
        model=_ask(pynvml.nvmlDeviceGetName, handle),
        memory=None if memory is None else memory.total,
        minor=_ask(pynvml.nvmlDeviceGetMinorNumber, handle),
        unusable="it is in MIG mode, and cannot be used whole" if is_partitioned else "",
    )


def _ask(query: Callable[..., T], *arguments: Any) -> T | None:
    """Run an NVML query, or return None. A card may support some queries and not others."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        log.debug("%s failed: %s", query.__name__, error)
        return None
