"""Machines from Amazon EC2, by way of boto3."""

import contextlib
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    HTTPClientError,
    IncompleteReadError,
)

from stower.common.errors import StowerError, unknown
from stower.common.text.units import GIB, MIB
from stower.framework.providers import Checked, Failure, Instance, Order, ProviderError, Setup
from stower.framework.providers.ec2_errors import Scope, meaning_of

CLUSTER_TAG, NAME_TAG, TYPE_TAG = "stower:cluster", "stower:machine", "stower:type"
PAGE = 1000
_OPTIONS = "region image subnets security_groups key_name instance_profile setup endpoint".split()
_LONGEST_SETUP = 12_000  # User data may have 16 KiB.
# A machine's kernel takes this fraction of its memory, and its daemons this many bytes.
_KERNEL_PART, _DAEMON_BYTES = 0.05, 550 * MIB
# The families that share a quota of CPUs. Any other family has a quota of its own.
_QUOTA_GROUPS = {"vt": "g", **dict.fromkeys("a c d h i im is m r t z".split(), "standard")}
_ALIVE = {"Name": "instance-state-name", "Values": ["pending", "running", "stopping", "stopped"]}
# A spot request gets one of these codes two minutes before its instance is taken away.
_NOTICES = ("marked-for-", "instance-terminated-", "instance-stopped-")


class Ec2Provider:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._options = options = {k.lower().replace("-", "_"): v for k, v in setup.options.items()}
        if unexpected := options.keys() - set(_OPTIONS):
            raise StowerError(f"pool: {unknown('option of ec2', min(unexpected), _OPTIONS)}")
        if missing := {"region", "image"} - options.keys():
            raise StowerError(f"pool: ec2 needs {min(missing)} in [pool.provider_options]")
        if len(options.get("setup", "").encode()) > _LONGEST_SETUP:
            raise StowerError(f"pool: setup is longer than the limit of {_LONGEST_SETUP} bytes")
        if not setup.masters:
            raise StowerError("pool: machines of ec2 join on TCP, so run `stower init` first")
        self._instance_types = {name: t.instance_type or name for name, t in setup.types.items()}
        self._client: Any = None
        self._root_disk = ("", 0)  # The image's root device, and its size in GiB.

    def check(self) -> Checked:
        options = self._options
        with self._translated():
            self._client = boto3.session.Session().client(
                "ec2",
                region_name=options["region"],
                endpoint_url=options.get("endpoint"),
                config=Config(
                    retries={"total_max_attempts": 1}, connect_timeout=10, read_timeout=30
                ),
            )
            images = self._client.describe_images(ImageIds=[options["image"]])["Images"]
            if not images:
                raise ProviderError(Failure.REFUSED, f"there is no image {options['image']}")
            if subnets := self._words("subnets"):
                self._client.describe_subnets(SubnetIds=subnets)
            bad = {name: text for name in self._setup.types if (text := self._fault_of(name))}
        device = images[0].get("RootDeviceName", "")
        disks = images[0].get("BlockDeviceMappings", ())
        sizes = (
            each.get("Ebs", {}).get("VolumeSize", 0)
            for each in disks
            if each["DeviceName"] == device
        )
        self._root_disk = (device, next(sizes, 0))
        return Checked(self._setup.runtimes, tuple(subnets), bad)

    def _fault_of(self, name: str) -> str:
        kind, instance_type = self._setup.types[name], self._instance_types[name]
        try:
            [real] = self._client.describe_instance_types(InstanceTypes=[instance_type])[
                "InstanceTypes"
            ]
        except ClientError as error:
            if not error.response["Error"]["Code"].startswith("InvalidInstanceType"):
                raise
            return f"EC2 has no instance type {instance_type}"
        cpus = real["VCpuInfo"]["DefaultVCpus"]
        gpus = sum(each["Count"] for each in real.get("GpuInfo", {}).get("Gpus", ()))
        memory = int(real["MemoryInfo"]["SizeInMiB"] * MIB * (1 - _KERNEL_PART)) - _DAEMON_BYTES
        if kind.cpus > cpus * 1000 or kind.gpus > gpus * 1000:
            return f"{instance_type} has {cpus} CPUs and {gpus} GPUs"
        if kind.memory > memory:
            return f"{instance_type} has at most {max(memory, 0) // MIB}m of memory for containers"
        return ""

    def create(self, order: Order) -> str:
        if order.again and (id := self._find(order.name)):
            return id
        try:
            with self._translated(order.type):
                return str(
                    self._client.run_instances(**self._request(order))["Instances"][0]["InstanceId"]
                )
        except ProviderError as error:
            # The name is the client token. A repeated request has a new join token, so EC2 sees a
            # mismatch.
            if str(error).startswith("IdempotentParameterMismatch"):
                raise ProviderError(
                    Failure.UNKNOWN, "it was created, and is not listed yet"
                ) from None
            raise

    def _request(self, order: Order) -> dict[str, Any]:
        kind = self._setup.types[order.type]
        options = self._options
        tags = {
            CLUSTER_TAG: self._setup.cluster,
            NAME_TAG: order.name,
            TYPE_TAG: order.type,
            "Name": order.name,
        }
        device, size = self._root_disk
        disk = {"VolumeSize": size + math.ceil(kind.disk / GIB), "DeleteOnTermination": True}
        spot = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
        request = {
            "ClientToken": order.name,
            "ImageId": options["image"],
            "InstanceType": self._instance_types[order.type],
            "MinCount": 1,
            "MaxCount": 1,
            "UserData": user_data(order, self._setup.masters, options.get("setup", "")),
            "TagSpecifications": [
                {
                    "ResourceType": "instance",
                    "Tags": [{"Key": k, "Value": v} for k, v in tags.items()],
                }
            ],
            "InstanceInitiatedShutdownBehavior": "terminate",
            # A limit of one hop keeps containers from reading the user data and the instance's
            # credentials.
            "MetadataOptions": {"HttpTokens": "required", "HttpPutResponseHopLimit": 1},
            "SubnetId": order.zone,
            "SecurityGroupIds": self._words("security_groups"),
            "KeyName": options.get("key_name"),
            "IamInstanceProfile": (name := options.get("instance_profile")) and {"Name": name},
            "BlockDeviceMappings": kind.disk and [{"DeviceName": device, "Ebs": disk}],
            "InstanceMarketOptions": kind.spot and {"MarketType": "spot", "SpotOptions": spot},
        }
        return {name: value for name, value in request.items() if value}

    def list(self) -> Sequence[Instance]:
        found = self._describe()
        requests = [
            each["SpotInstanceRequestId"] for each in found if "SpotInstanceRequestId" in each
        ]
        interrupted = set()
        with self._translated():
            # A filter takes at most 200 values. Asking by id would fail for a request that is not
            # listed yet.
            for start in range(0, len(requests), 200):
                named = {
                    "Name": "spot-instance-request-id",
                    "Values": requests[start : start + 200],
                }
                for each in self._client.describe_spot_instance_requests(Filters=[named])[
                    "SpotInstanceRequests"
                ]:
                    if each["Status"]["Code"].startswith(_NOTICES):
                        interrupted.add(each["SpotInstanceRequestId"])
        tagged = ((each, {t["Key"]: t["Value"] for t in each["Tags"]}) for each in found)
        return [
            Instance(
                each["InstanceId"],
                tags[NAME_TAG],
                tags.get(TYPE_TAG, ""),
                each.get("SpotInstanceRequestId") in interrupted,
            )
            for each, tags in tagged
            if NAME_TAG in tags
        ]

    def destroy(self, id: str) -> None:
        try:
            with self._translated():
                self._client.terminate_instances(InstanceIds=[id])
        except ProviderError as error:
            if not str(error).startswith("InvalidInstanceID.NotFound"):
                raise

    def _find(self, name: str) -> str:
        found = self._describe({"Name": f"tag:{NAME_TAG}", "Values": [name]})
        return str(found[0]["InstanceId"]) if found else ""

    def _describe(self, *more: object) -> Sequence[Any]:
        filters = [{"Name": f"tag:{CLUSTER_TAG}", "Values": [self._setup.cluster]}, _ALIVE, *more]
        pages = self._client.get_paginator("describe_instances").paginate(
            Filters=filters, PaginationConfig={"PageSize": PAGE}
        )
        with self._translated():
            return [i for page in pages for each in page["Reservations"] for i in each["Instances"]]

    def _words(self, option: str) -> Sequence[str]:
        return re.findall(r"[^\s,;]+", self._options.get(option, ""))

    @contextlib.contextmanager
    def _translated(self, type_name: str = "") -> Iterator[None]:
        try:
            yield
        except ClientError as error:
            raise self._error(error.response, type_name) from None
        except (BotoCoreError, ValueError) as error:
            lost = isinstance(error, HTTPClientError | IncompleteReadError)
            raise ProviderError(Failure.UNKNOWN if lost else Failure.REFUSED, str(error)) from None

    def _error(self, response: Any, type_name: str) -> ProviderError:
        code, message = (response["Error"].get(each) or "" for each in ("Code", "Message"))
        status = response["ResponseMetadata"].get("HTTPStatusCode", 500)
        failure, zonal, scope = meaning_of(status, code, message)
        also: Sequence[str] = ()
        if type_name and scope is Scope.ALL:
            also = tuple(self._setup.types)
        elif type_name and scope is Scope.QUOTA_GROUP:
            group = self._quota_group(type_name)
            also = [name for name in self._setup.types if self._quota_group(name) == group]
        return ProviderError(failure, f"{code}: {message}", zonal=zonal, also=also)

    def _quota_group(self, name: str) -> tuple[str, bool]:
        family = re.split("[^a-z]", self._instance_types[name])[0]
        return (_QUOTA_GROUPS.get(family, family), self._setup.types[name].spot)


def user_data(order: Order, masters: str, setup: str) -> str:
    """Build the boot script. The token is used for the join only, and is in no command line."""
    executor = f'stower executor --dir "$STOWER_DIR" {shlex.join(order.arguments)}'
    keep_running = f"until {executor}; do [ $? = 2 ] && exit; sleep 1; done"
    lines = [
        "#!/bin/sh",
        "set -e",
        'export STOWER_DIR="${STOWER_DIR:-/var/lib/stower-node}"',
        setup.replace("\r\n", "\n"),
        f"STOWER_TOKEN={order.token} {executor} --join {shlex.quote(masters)} --join-only",
        f'setsid sh -c {shlex.quote(keep_running)} >>"$STOWER_DIR/log" 2>&1 </dev/null &',
    ]
    return "\n".join(lines) + "\n"
