"""One Nomad server with its log on disk. Nodes are registered over its RPC, and run nothing."""

import contextlib
import json
import socket
import tempfile
import uuid
from pathlib import Path

import msgspec

from benchmarks import load
from benchmarks.peers import answers, start
from tests.support.tools import until

ADDRESSES = {"http": "127.0.0.1", "rpc": "127.0.0.1", "serf": "127.0.0.1"}
CONFIG = {
    "bind_addr": "127.0.0.1",
    "advertise": ADDRESSES,
    "log_level": "ERROR",
    "disable_update_check": True,
    "consul": {"auto_advertise": False, "server_auto_join": False, "client_auto_join": False},
    "server": {"enabled": True, "bootstrap_expect": 1, "heartbeat_grace": "1h"},
}
ADDRESS = {"Family": "ipv4", "Alias": "default", "Address": "127.0.0.1"}
MEGAHERTZ = 1000  # To a CPU.


def connect():
    return load.Client(socket.create_connection(("127.0.0.1", 4646)))


def register(connection, number):
    room = {
        "Cpu": {"CpuShares": load.CPUS * MEGAHERTZ, "TotalCpuCores": 1, "ReservableCpuCores": [0]},
        "Memory": {"MemoryMB": 4096 * load.CPUS},
        "Disk": {"DiskMB": 1 << 20},
        "NodeNetworks": [{"Mode": "host", "Device": "lo", "Addresses": [ADDRESS]}],
        "Networks": [{"Mode": "host", "Device": "lo", "IP": "127.0.0.1", "MBits": 1000}],
    }
    node = {
        "ID": str(uuid.uuid4()),
        "SecretID": str(uuid.uuid4()),
        "Name": f"node-{number}",
        "Datacenter": "dc1",
        "Status": "ready",
        "Attributes": {"kernel.name": "linux", "nomad.version": "1.11.0", "driver.raw_exec": "1"},
        "NodeResources": room,
        "ReservedResources": {},
    }
    messages = (
        {"ServiceMethod": "Node.Register", "Seq": number},
        {"Node": node, "Region": "global"},
    )
    connection.sendall(b"".join(map(msgspec.msgpack.encode, messages)))
    assert b"\xa5Error\xa0" in (answer := connection.recv(1 << 16)), answer


def add_job(client, number):
    task = {
        "Name": "t",
        "Driver": "raw_exec",
        "Config": {"command": "true"},
        "Resources": {"CPU": MEGAHERTZ, "MemoryMB": 32},
    }
    group = {"Name": "g", "Count": load.ARRAY, "Tasks": [task]}
    client.call(
        "POST", "/v1/jobs", {"Job": {"ID": f"job{number}", "Type": "batch", "TaskGroups": [group]}}
    )


def measure(server):
    client, jobs = connect(), load.CONTAINERS // load.ARRAY
    with socket.create_connection(("127.0.0.1", 4647)) as connection:
        connection.sendall(b"\1")  # What follows is Nomad's own RPC.
        for number in range(load.NODES):
            register(connection, number)

    def all_of_them():
        load.from_clients(connect, add_job, jobs)
        until(lambda: placed() == load.CONTAINERS, seconds=90)

    def placed():
        listed = json.loads(client.call("GET", "/v1/jobs"))
        return sum(job["JobSummary"]["Summary"]["g"]["Starting"] for job in listed)

    return {"rate": load.CONTAINERS / load.timed(all_of_them), "memory": server.memory_info().rss}


def main():
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        (folder / "nomad.json").write_text(json.dumps(CONFIG | {"data_dir": f"{folder}/data"}))
        server = start(stack, folder, "nomad", "agent", "-config=nomad.json")
        # It has a key some time after it has become the leader, and takes no node before that.
        answers(lambda: b"active" in connect().call("GET", "/v1/operator/keyring/keys"))
        print(json.dumps(measure(server)), flush=True)


if __name__ == "__main__":
    main()
