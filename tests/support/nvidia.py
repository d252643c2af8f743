"""Stand-ins for NVIDIA's software, so that a real engine and executor believe in four cards."""

import json

CARDS = [f"GPU-{number}{number}aa" for number in range(4)]

_NVML = f"""
class NVMLError(Exception): pass
NVML_DEVICE_MIG_ENABLE = 1
def nvmlInit(): pass
def nvmlShutdown(): pass
def nvmlDeviceGetCount(): return {len(CARDS)}
def nvmlDeviceGetHandleByIndex(index): return index
def nvmlDeviceGetUUID(handle): return {CARDS}[handle]
def nvmlDeviceGetName(handle): return "NVIDIA GB10"
def nvmlDeviceGetMinorNumber(handle): return handle
def nvmlDeviceGetMigMode(handle): raise NVMLError
def nvmlDeviceGetMemoryInfo(handle): raise NVMLError
"""


def install(folder):
    """Fill a folder for an engine's PATH and an executor's PYTHONPATH. `cdi` goes in its /run.

    An engine serves requests for GPUs if it finds the hook. It tells the hook which cards to put
    in a container through NVIDIA_VISIBLE_DEVICES, which the container can then show.
    """
    (folder / "pynvml.py").write_text(_NVML)
    hook = folder / "nvidia-container-runtime-hook"
    hook.write_text("#!/bin/sh\ncat >/dev/null\n")
    hook.chmod(0o755)
    devices = [{"name": card, "containerEdits": {"env": [f"BY_CDI={card}"]}} for card in CARDS]
    description = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}
    (folder / "cdi").mkdir()
    (folder / "cdi/nvidia.json").write_text(json.dumps(description))
    return folder
