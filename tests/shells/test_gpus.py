"""Finding GPUs, and giving a container its own. No card is needed: NVML's calls are replaced."""

from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from stower.common.config.settings import NodeSettings
from stower.common.errors import StowerError
from stower.common.model.protocol import Node, Task
from stower.common.model.resources import Claim, Resources
from stower.common.model.values import Payload
from stower.executor import machine
from stower.executor.core.events import Prepare
from stower.executor.gpus import NodeGpus, choose
from stower.executor.nvml import Card
from stower.executor.runtimes.docker.capabilities import Capabilities
from stower.executor.runtimes.docker.config import engine_config
from stower.executor.runtimes.docker.gpus import taken_gpus, with_gpus

# The minor numbers of device files need not follow the indexes.
CARDS = [Card(n, f"GPU-{n}abc", "NVIDIA A100", 80 << 30, minor=3 - n) for n in range(4)]
ALL_FOUR = NodeGpus(tuple(CARDS), has_driver=True)


def describe(**settings):
    settings = NodeSettings(name="n1", **settings)
    return machine.describe(
        settings, Path.cwd(), "disk", None, True, machine.find_gpus(settings, 0)
    )


def unsupported(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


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
        "nvmlDeviceGetMinorNumber": lambda handle: handle,
        "nvmlDeviceGetMigMode": unsupported,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)
    for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)


def test_a_machine_without_a_driver_has_no_gpus(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", unsupported)
    assert (describe().capacity.milli_gpus, describe().labels) == (0, {})


@pytest.mark.usefixtures("two_cards")
def test_gpus_are_found_with_their_model_and_memory():
    node = describe()
    assert (node.capacity.milli_gpus, node.gpu_ids) == (2000, ("GPU-0abc", "GPU-1abc"))
    assert node.labels == {"gpu.model": "NVIDIA A100", "gpu.memory": "80g"}
    assert describe(gpus=1000, labels={"gpu.model": "a100"}).labels["gpu.model"] == "a100"


@pytest.mark.usefixtures("two_cards")
@pytest.mark.parametrize(
    ("query", "ids", "labels"),
    [
        ("nvmlDeviceGetMemoryInfo", ("GPU-0abc", "GPU-1abc"), ["gpu.model"]),
        ("nvmlDeviceGetName", ("GPU-0abc", "GPU-1abc"), ["gpu.memory"]),
        ("nvmlDeviceGetUUID", ("0", "1"), ["gpu.model", "gpu.memory"]),
        ("nvmlShutdown", ("GPU-0abc", "GPU-1abc"), ["gpu.model", "gpu.memory"]),
    ],
)
def test_a_failed_query_costs_only_its_own_fact(monkeypatch, query, ids, labels):
    monkeypatch.setattr(pynvml, query, unsupported)
    assert (describe().gpu_ids, list(describe().labels)) == (ids, labels)


@pytest.mark.usefixtures("two_cards")
@pytest.mark.parametrize(
    ("query", "answer", "cause"),
    [
        (
            "nvmlDeviceGetHandleByIndex",
            lambda n: n or unsupported(),
            "the driver says: Not Supported",
        ),
        ("nvmlDeviceGetMigMode", lambda n: [1 - n, 0], "it is in MIG mode"),
    ],
)
def test_a_card_that_cannot_be_used_is_left_out_and_named(monkeypatch, query, answer, cause):
    monkeypatch.setattr(pynvml, query, answer)
    node = describe()
    assert node.gpu_ids == ("GPU-1abc",)
    assert node.warnings[0].startswith(f"GPU 0 is not offered: {cause}")


@pytest.mark.parametrize(
    ("settings", "environment", "numbers"),
    [
        ({}, {}, [0, 1, 2, 3]),
        ({}, {"CUDA_VISIBLE_DEVICES": "2,3"}, [2, 3]),
        ({}, {"CUDA_VISIBLE_DEVICES": "GPU-3a, 1"}, [3, 1]),
        ({}, {"CUDA_VISIBLE_DEVICES": "1,-1,2"}, [1]),
        ({}, {"CUDA_VISIBLE_DEVICES": ""}, []),
        ({}, {"NVIDIA_VISIBLE_DEVICES": "1,3"}, [1, 3]),
        ({}, {"NVIDIA_VISIBLE_DEVICES": "all"}, [0, 1, 2, 3]),
        pytest.param(
            {},
            {"NVIDIA_VISIBLE_DEVICES": "2,3,6,7"},
            [0, 1, 2, 3],
            id="counted anew in a container",
        ),
        ({"gpus": 1000}, {"CUDA_VISIBLE_DEVICES": "2,3"}, [2]),
        ({"gpu_devices": ("1", "GPU-3abc")}, {}, [1, 3]),
        ({"exclude_gpus": ("0", "gpu-2ABC")}, {}, [1, 3]),
        ({"exclude_gpus": ("2",)}, {"CUDA_VISIBLE_DEVICES": "2,3"}, [3]),
    ],
)
def test_which_cards_are_offered(settings, environment, numbers):
    offered = choose(NodeSettings(**settings), CARDS, environment, True).offered
    assert offered == tuple(CARDS[number] for number in numbers)


def test_nodes_on_one_machine_never_share_a_card():
    nodes = [choose(NodeSettings(gpus=3000), CARDS, {}, True, skip) for skip in (0, 3, 6)]
    ids = [card.id for node in nodes for card in node.offered]
    assert ids[:4] == [card.uuid for card in CARDS]
    assert len(set(ids)) == 9 and all(int(each) > 3 for each in ids[4:])
    assert nodes[1].warnings == ("2 of its 3 GPUs are only counted: no card is left",)


def test_counted_gpus_are_numbered_from_0_on_each_node_where_there_is_no_driver():
    gpus = choose(NodeSettings(gpus=2000), [], {}, False, skip=2)
    assert [card.id for card in gpus.offered] == ["0", "1"]
    assert gpus.warnings == ("the machine has no GPU driver, so its GPUs are only counted",)


@pytest.mark.parametrize(
    ("settings", "environment", "cause"),
    [
        ({"gpu_devices": ("7",)}, {}, "has no GPU 7; it has 0 .GPU-0abc., "),
        ({"gpu_devices": ("0",)}, {"CUDA_VISIBLE_DEVICES": "GPU-1abc"}, "has no GPU 0"),
        ({"exclude_gpus": ("GPU-9",)}, {}, "this machine has no GPU GPU-9"),
        ({}, {"CUDA_VISIBLE_DEVICES": "0"}, "CUDA_DEVICE_ORDER=PCI_BUS_ID"),
    ],
)
def test_a_list_that_is_wrong_or_ambiguous_is_refused(settings, environment, cause):
    unlike = [*CARDS[:3], CARDS[3]._replace(model="NVIDIA T4")]
    with pytest.raises(StowerError, match=cause):
        choose(NodeSettings(**settings), unlike, environment, True)


@pytest.mark.parametrize(("devices", "seen"), [((1,), "GPU-1abc"), ((), "void")])
def test_an_engine_is_told_only_the_claimed_devices(devices, seen):
    claim = Claim(Resources(1, 1, 250 * len(devices)), (), devices)
    task = Task("t", claim, "cuda", Payload(b'{"Env": ["NVIDIA_VISIBLE_DEVICES=all"]}'))
    node = Node("n1", Resources(), gpu_ids=tuple(card.id for card in CARDS))
    config = engine_config(Prepare("docker", "c", "stower", task), node, ALL_FOUR, Capabilities())
    assert config["Env"] == [f"NVIDIA_VISIBLE_DEVICES={seen}"]
    assert [each["DeviceIDs"] for each in config["HostConfig"].get("DeviceRequests", [])] == [
        [seen]
    ] * len(devices)


@pytest.mark.parametrize(
    ("gpus", "engine"),
    [
        (NodeGpus(has_driver=True), Capabilities()),
        (NodeGpus(), Capabilities(has_nvidia_runtime=True)),
    ],
)
def test_cards_that_are_not_offered_are_hidden_too(gpus, engine):
    assert with_gpus({"HostConfig": {}}, [], gpus, engine)["Env"] == ["NVIDIA_VISIBLE_DEVICES=void"]


def request(**fields):
    return {"DeviceRequests": [{"Capabilities": [["gpu"]], **fields}]}


BY_CDI = {"DeviceRequests": [{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=all"]}]}
NARROWED = request(Count=0, DeviceIDs=["GPU-1abc"])


@pytest.mark.parametrize(
    ("host", "engine", "expected"),
    [
        (request(Count=-1), {}, NARROWED),
        (BY_CDI, {}, NARROWED),
        (
            BY_CDI,
            {"has_cdi": True},
            {"DeviceRequests": [{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=GPU-1abc"]}]},
        ),
        ({"Runtime": "nvidia"}, {}, NARROWED),
        ({"Runtime": "nvidia"}, {"has_nvidia_runtime": True}, {"Runtime": "nvidia"}),
    ],
)
def test_the_users_means_are_kept_where_the_engine_has_them(host, engine, expected):
    config = with_gpus({"HostConfig": host}, ["GPU-1abc"], ALL_FOUR, Capabilities(**engine))
    assert config == {"HostConfig": expected, "Env": ["NVIDIA_VISIBLE_DEVICES=GPU-1abc"]}


@pytest.mark.parametrize(
    ("host", "variable", "positions"),
    [
        ({}, "all", ()),
        (request(Count=-1), None, (0, 1, 2)),
        (request(Count=2), None, (0,)),
        (request(Count=0), None, ()),
        (request(DeviceIDs=["0", "2"]), None, (1,)),
        (request(DeviceIDs=["GPU-3abc"]), "all", (2,)),
        (request(DeviceIDs=["GPU-0abc"]), None, ()),
        (request(Count=-1, Driver="nvidia", Capabilities=[["compute"]]), None, (0, 1, 2)),
        (BY_CDI, None, (0, 1, 2)),
        ({"DeviceRequests": [{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=3"]}]}, None, (2,)),
        ({"Runtime": "nvidia"}, "1,GPU-3abc", (0, 2)),
        ({"Runtime": "nvidia"}, "all", (0, 1, 2)),
        ({"Runtime": "nvidia"}, "void", ()),
        (
            {"Devices": [{"PathOnHost": "/dev/nvidia0"}, {"PathOnHost": "/dev/nvidiactl"}]},
            None,
            (2,),
        ),
    ],
)
def test_what_a_container_started_on_the_engine_takes_of_cards_1_to_3(host, variable, positions):
    config = {"Env": [f"NVIDIA_VISIBLE_DEVICES={variable}"] if variable else None}
    gpus = NodeGpus(tuple(CARDS[1:]), has_driver=True)
    assert taken_gpus({"Config": config, "HostConfig": host}, gpus) == positions
