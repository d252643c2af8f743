"""Finding GPUs, and giving a container its own. No card is needed: NVML's calls are replaced."""

from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from stower.common.protocol import Task
from stower.common.resources import Claim, Resources
from stower.common.settings import NodeSettings
from stower.common.values import Payload
from stower.executor import machine
from stower.executor.core.events import Prepare
from stower.executor.runtimes.docker.config import engine_config


def describe(**settings):
    return machine.describe(
        NodeSettings(name="n1", **settings), Path.cwd(), "disk", None, allow_host=True
    )


@pytest.fixture
def two_cards(monkeypatch):
    calls = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda handle: f"GPU-{handle}abc",
        "nvmlDeviceGetName": lambda _: "NVIDIA A100",
        "nvmlDeviceGetMemoryInfo": lambda _: SimpleNamespace(total=81920 << 20),
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)


def test_a_machine_without_a_driver_has_no_gpus(monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    assert (describe().capacity.milli_gpus, describe().labels) == (0, {})


@pytest.mark.usefixtures("two_cards")
def test_gpus_are_found_with_their_model_and_memory():
    node = describe()
    assert (node.capacity.milli_gpus, node.gpu_ids) == (2000, ("GPU-0abc", "GPU-1abc"))
    assert node.labels == {"gpu.model": "NVIDIA A100", "gpu.memory": "80g"}
    assert describe(gpus=1000, labels={"gpu.model": "a100"}).labels["gpu.model"] == "a100"


@pytest.mark.usefixtures("two_cards")
@pytest.mark.parametrize(("devices", "seen"), [((1,), "GPU-1abc"), ((), "void")])
def test_an_engine_is_told_only_the_claimed_devices(devices, seen):
    claim = Claim(Resources(1, 1, 250 * len(devices)), (), devices)
    task = Task("t", claim, "cuda", Payload(b'{"Env": ["NVIDIA_VISIBLE_DEVICES=all"]}'))
    config = engine_config(Prepare("docker", "c", "stower", task), describe())
    assert config["Env"] == [f"NVIDIA_VISIBLE_DEVICES={seen}"]
    assert [each["DeviceIDs"] for each in config["HostConfig"].get("DeviceRequests", [])] == [
        [seen]
    ] * len(devices)
