"""Finds NVIDIA GPUs through NVML, if the extra `gpu` is installed."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from stower.common.units import GIB

log = logging.getLogger(__name__)


class Gpu(NamedTuple):
    id: str
    model: str
    memory: int


def find() -> list[Gpu]:
    """In the driver's order. None if there is no driver."""
    try:
        import pynvml
    except ImportError:
        if Path("/dev/nvidiactl").exists():
            log.warning("this machine's GPUs are not offered: install Stower's extra 'gpu'")
        return []
    try:
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return [
                Gpu(
                    pynvml.nvmlDeviceGetUUID(handle),
                    pynvml.nvmlDeviceGetName(handle),
                    pynvml.nvmlDeviceGetMemoryInfo(handle).total,
                )
                for handle in handles
            ]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        log.info("no GPUs were found: %s", error)
        return []


def labels(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Any of a node's GPUs may be given to a container, so the labels are true of them all."""
    if not gpus:
        return {}
    models = sorted({gpu.model for gpu in gpus})
    return {
        "gpu.model": models[0] if len(models) == 1 else "mixed",
        "gpu.memory": f"{round(min(gpu.memory for gpu in gpus) / GIB)}g",
    }
