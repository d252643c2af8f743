"""The commands that READMEs give for GPUs, on a real engine with stand-ins for four cards."""

import shlex

import pytest

from tests.support import nvidia
from tests.support.cluster import Cluster
from tests.support.engine import Engine, clear
from tests.support.nvidia import CARDS
from tests.support.tools import run, tool, until

GIB = 1 << 30
SHOW = ("busybox", "sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES")


@pytest.fixture(scope="module")
def gpu_node(tmp_path_factory):
    programs = nvidia.install(tmp_path_factory.mktemp("nvidia"))
    with Engine(programs=programs, prelude=f"cp -r {programs}/cdi /run/") as engine:
        node = f"name=n1,cpus=4,memory=8g,engine={engine.address}"
        cluster = Cluster(node, options=["--allow=host-namespaces,devices,host-mounts"])
        cluster.env["PYTHONPATH"] = str(programs)
        cluster.env.pop("CUDA_VISIBLE_DEVICES", None)
        with cluster:
            yield cluster, engine


@pytest.fixture
def engine(gpu_node):
    return gpu_node[1]


@pytest.fixture
def cluster(gpu_node, engine):
    yield gpu_node[0]
    clear(gpu_node[0].address)
    engine.clear()
    until(lambda: used(gpu_node[0])["gpus"] == 0)


def used(cluster):
    return cluster.nodes()["n1"]["used"]


@pytest.mark.parametrize("cli", ["docker", "stower"])
@pytest.mark.parametrize(
    ("options", "cards", "warning"),
    [
        ("--gpus all", CARDS, "all those of the node"),
        ("--gpus 2", CARDS[:2], ""),
        ("--gpus 0", [], ""),
        ("""--gpus '"device=1,3"'""", CARDS[:2], "device=1,3 is read as 2 GPUs"),
        (f"--gpus device={CARDS[2]}", CARDS[2:3], ""),
        ("""--gpus 'all,"capabilities=compute,utility"'""", CARDS, "all those of the node"),
        ("--device nvidia.com/gpu=all", CARDS, "all those of the node"),
        ("--runtime=nvidia -e NVIDIA_VISIBLE_DEVICES=0,1", CARDS[:2], "read as 2 GPUs"),
        ("--runtime nvidia", CARDS, "all those of the node"),
        ("--gpus 1 -e NVIDIA_VISIBLE_DEVICES=all", CARDS[:1], ""),
        ("-e NVIDIA_VISIBLE_DEVICES=all", [], "alone gives no GPU"),
        ("--gpus all --ipc=host --ulimit memlock=65536 --ulimit stack=67108864", CARDS, "all"),
    ],
)
def test_each_form_gets_its_cards_and_books_them(cluster, cli, options, cards, warning):
    result = getattr(cluster, cli)("run", "--name=job", *shlex.split(options), *SHOW)
    assert result.stdout == f"{','.join(cards) or 'void'}\n"
    assert warning in result.stderr and bool(warning) == bool(result.stderr)
    assert cluster.inspect("job")["Stower"]["Reserved"]["gpus"] == len(cards)


def test_a_cdi_device_is_given_through_cdi(cluster):
    device = f"--device=nvidia.com/gpu={CARDS[3]}"
    result = cluster.docker("run", device, "busybox", "sh", "-c", "echo $BY_CDI")
    assert result.stdout.strip() == CARDS[3]


@pytest.mark.parametrize(
    ("service", "count"),
    [
        ("gpus: all", 4),
        ("devices: [nvidia.com/gpu=all]", 4),
        ("runtime: nvidia", 4),
        ("gpus: [{count: 3}]", 3),
        *(
            (f"deploy: {{resources: {{reservations: {{devices: [{device}]}}}}}}", count)
            for device, count in [
                ("{driver: nvidia, count: all, capabilities: [gpu]}", 4),
                ("{capabilities: [gpu]}", 4),
                ("{driver: nvidia, count: 1, capabilities: [compute, utility]}", 1),
                ("{driver: nvidia, device_ids: ['0', '3'], capabilities: [gpu]}", 2),
                ("{driver: cdi, device_ids: [nvidia.com/gpu=all], capabilities: [gpu]}", 4),
            ]
        ),
    ],
)
def test_each_form_of_compose(cluster, tmp_path, service, count):
    (tmp_path / "compose.yaml").write_text(
        f"services:\n  model:\n    image: busybox\n    command: sleep 600\n    {service}\n"
    )
    run(tool("docker-compose"), "-p", "demo", "up", "-d", env=cluster.env, cwd=tmp_path)
    assert (cluster.state("demo-model-1"), used(cluster)["gpus"]) == ("running", count)


def test_a_container_started_on_the_engine_keeps_its_cards(cluster, engine):
    engine.docker("run", "-d", "--gpus", f'"device=0,{CARDS[1]}"', "busybox", "sleep", "99")
    until(lambda: used(cluster)["gpus"] == 2)
    assert cluster.docker("run", "--gpus=2", *SHOW).stdout.strip() == ",".join(CARDS[2:])
    cluster.docker("run", "-d", "--name=all", "--gpus=all", *SHOW)
    assert cluster.inspect("all")["Stower"]["Reason"] == "needs all GPUs of a node, n1 has 2 free"
    engine.docker("kill", *engine.ids())
    assert cluster.docker("logs", "-f", "all").stdout.strip() == ",".join(CARDS)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--gpus 5", "no node can ever fit"),
        ("--gpus device=GPU-99", "no single node offers the GPU GPU-99"),
        ("--gpus device=0,2", "two pairs of quotes"),
        ("--gpus device=0:1", "is a MIG instance"),
        (f"""--gpus '"device=0,{CARDS[1]}"'""", "all of the cards by UUID, or none"),
        ("--gpus all -l stower.gpu-share=0.5", "it is a part of one GPU"),
        ("--device /dev/nvidia0", "it would take a GPU unbooked"),
        ("--device /dev/", "it would take a GPU unbooked"),
        ("--device amd.com/gpu=0", "Stower books only nvidia.com/gpu=NAME"),
        ("--device-cgroup-rule 'c 195:* rwm'", "it would open GPUs"),
        ("--annotation cdi.k8s.io/a=nvidia.com/gpu=0", "it would take a device"),
        ("--mount type=image,src=busybox,dst=/i", "--mount type=image is not supported"),
        ("--cpu-rt-runtime 950000", "--cpu-rt-runtime is not supported"),
        ("--cpuset-cpus 0-7", "no node can ever fit 8 CPU"),
    ],
)
def test_what_cannot_be_booked_is_refused_by_name(cluster, options, cause):
    assert cause in cluster.docker("run", *shlex.split(options), *SHOW, status=125).stderr


@pytest.mark.parametrize(
    ("options", "booked", "warning"),
    [
        ("--shm-size 64m", 32 << 20, ""),
        ("--shm-size 1g", GIB + (32 << 20), ""),
        ("--tmpfs /a:rw,size=1g --mount type=tmpfs,dst=/b,tmpfs-size=2g", 3 * GIB + (32 << 20), ""),
        ("--tmpfs /a:size=25%", 2 * GIB + (32 << 20), ""),
        (
            "--mount src=fast,dst=/a,volume-opt=type=tmpfs,volume-opt=device=tmpfs,"
            "volume-opt=o=size=1g",
            GIB + (32 << 20),
            "",
        ),
        ("--shm-size 4g --memory-reservation 1g", GIB, ""),
        ("--shm-size 1g -m 2g", 2 * GIB, ""),
        ("--shm-size 4g -m 2g", 2 * GIB, "4 GiB of --shm-size cannot be backed"),
        ("--shm-size 64g", 8 * GIB, "64 GiB of --shm-size cannot be backed"),
    ],
)
def test_files_in_memory_are_booked_or_said_to_be_unbacked(cluster, options, booked, warning):
    result = cluster.docker("run", "-d", *options.split(), "busybox", "sleep", "99")
    assert warning in result.stderr and bool(warning) == bool(result.stderr)
    assert used(cluster)["memory"] == booked


def test_stower_run_sends_the_engine_what_docker_run_does(cluster, tmp_path):
    (tmp_path / "env").write_bytes(b'\xef\xbb\xbf# A note\r\nA="b c"\r\n\r\n  D=e=f\r\nHOME\r\n')
    options = shlex.split(
        "--env-file env -e D=last -v .:/w:ro --mount type=bind,src=./env,dst=/env,readonly "
        "--mount src=data,dst=/data,volume-label=k=v --tmpfs /scratch:size=1m --read-only "
        "--shm-size 128m -m 256m --memory-swap -1 --cpuset-cpus 0 --pids-limit 99 --ipc shareable "
        "--ulimit nofile=99:199 --sysctl net.core.somaxconn=77 --device /dev/null:/dev/nil:rw "
        "--add-host db:10.0.0.1 --dns 10.0.0.2 --hostname box --group-add 7 --cap-drop CAP_CHOWN "
        "--security-opt no-new-privileges --init --stop-signal SIGINT --stop-timeout 3 -P "
        "--log-driver local --log-opt max-size=1m --net bridge --expose 80 --pull never "
        "--health-cmd true --health-interval 9s --health-retries 2"
    )
    script = ("sh", "-c", 'echo "$A" $D $HOME; ls /w; hostname')
    found = []
    for cli in ("docker", "stower"):
        result = getattr(cluster, cli)(
            "run", "--name", cli, *options, "busybox", *script, cwd=tmp_path
        )
        assert result.stdout == f'"b c" last {cluster.env["HOME"]}\nenv\nbox\n'
        found.append(cluster.inspect(cli))
    by_docker, by_stower = ({k: v for k, v in each["HostConfig"].items() if v} for each in found)
    assert by_stower == by_docker
    for field in ("StopSignal", "StopTimeout", "ExposedPorts", "Healthcheck"):
        assert found[0]["Config"][field] and found[0]["Config"][field] == found[1]["Config"][field]


def test_stower_run_can_be_told_not_to_pull(cluster):
    refusal = cluster.stower("run", "--pull=never", "private", status=125).stderr
    assert refusal == "stower: No such image: private:latest\n"
