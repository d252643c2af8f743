"""The fields that we read of the API server's objects, and the summaries that we keep."""

import functools
import math
import re
from collections.abc import Mapping
from decimal import Decimal

import msgspec
from msgspec import field

from stower.common.config.settings import KubernetesSettings
from stower.common.model.protocol import DOCKER, Node
from stower.common.model.resources import NOTHING, WHOLE, Claim, Port, Resources
from stower.common.model.values import Value

OWNER, TASK, CONTAINER = "stower/owner", "stower/task", "stower/container"
USER = "stower/user"
# The name of the container in our pods. Admission controllers may add other containers.
MAIN = "main"

_QUANTITY = re.compile(
    r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE]([+-]?[0-9]{1,18})|([KMGTPE]i|[numkMGTPE]))?"
)
_SCALES = {
    **{unit: Decimal(1000) ** power for power, unit in enumerate("num kMGTPE", -3)},
    **{f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTPE", 1)},
}
_LARGEST = 1 << 60  # The API server lets anyone ask for 1e102.
_CLOSING_EFFECTS = ("NoSchedule", "NoExecute")
Amounts = dict[str, str]


class _ApiObject(msgspec.Struct, rename="camel", frozen=True, gc=False):
    pass


class Metadata(_ApiObject, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    deletion_timestamp: str | None = None
    next_page: str = field(default="", name="continue")


class _Condition(_ApiObject, frozen=True):
    type: str
    status: str
    reason: str = ""
    message: str = ""


class _Taint(_ApiObject, frozen=True):
    key: str
    effect: str


class _NodeSpec(_ApiObject, frozen=True):
    unschedulable: bool = False
    taints: tuple[_Taint, ...] = ()


class _Address(_ApiObject, frozen=True):
    type: str
    address: str


class _NodeStatus(_ApiObject, frozen=True):
    allocatable: Amounts = field(default_factory=dict)
    conditions: tuple[_Condition, ...] = ()
    addresses: tuple[_Address, ...] = ()


class NodeObject(_ApiObject, frozen=True):
    metadata: Metadata
    spec: _NodeSpec = _NodeSpec()
    status: _NodeStatus = _NodeStatus()


class _Requirements(_ApiObject, frozen=True):
    requests: Amounts = field(default_factory=dict)


class _Port(_ApiObject, frozen=True):
    host_port: int = 0
    protocol: str = "TCP"
    address: str = field(default="", name="hostIP")


class _Container(_ApiObject, frozen=True):
    name: str
    resources: _Requirements = _Requirements()
    ports: tuple[_Port, ...] = ()
    restart_policy: str = ""
    tty: bool = False
    stdin: bool = False


class _PodSpec(_ApiObject, frozen=True):
    node_name: str = ""
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()
    overhead: Amounts = field(default_factory=dict)
    resources: _Requirements = _Requirements()
    active_deadline_seconds: int = 0


class Timestamp(float):
    """Seconds since 1970. The decoder's hook converts the API's text to this type."""


def seconds(timestamp: Timestamp | None) -> float:
    return max(float(timestamp or 0), 0)


class ContainerStateDetails(_ApiObject, frozen=True):
    reason: str = ""
    message: str = ""
    exit_code: int = 0
    started_at: Timestamp | None = None
    finished_at: Timestamp | None = None


class ContainerState(_ApiObject, frozen=True):
    waiting: ContainerStateDetails | None = None
    running: ContainerStateDetails | None = None
    terminated: ContainerStateDetails | None = None


class _ContainerStatus(_ApiObject, frozen=True):
    name: str
    state: ContainerState = ContainerState()
    # The resources that the kubelet has admitted.
    allocated_resources: Amounts = field(default_factory=dict)
    resources: _Requirements = _Requirements()  # The resources that the runtime has applied.


class _PodStatus(_ApiObject, frozen=True):
    phase: str = ""
    resize: str = ""  # Before Kubernetes 1.33, in place of the condition PodResizePending.
    reason: str = ""
    message: str = ""
    conditions: tuple[_Condition, ...] = ()
    container_statuses: tuple[_ContainerStatus, ...] = ()
    init_container_statuses: tuple[_ContainerStatus, ...] = ()


class PodObject(_ApiObject, frozen=True):
    metadata: Metadata
    spec: _PodSpec = _PodSpec()
    status: _PodStatus = _PodStatus()


class KubernetesNode(Value, frozen=True):
    node: Node
    ready: bool
    closed: str
    most_pods: int


class OwnPodStatus(Value, frozen=True):
    """The details that are kept only for a pod of ours."""

    task: str
    container: str
    state: ContainerState
    reason: str = ""  # The kubelet's reason for refusing or ending the whole pod.
    message: str = ""
    disruption: str = ""  # Why someone else is evicting or preempting the pod.
    deleting: bool = False
    has_deadline: bool = False
    tty: bool = False
    stdin: bool = False


class Pod(Value, frozen=True):
    key: str  # The pod's namespace and name.
    node: str
    claim: Claim | None  # The claim is None once the pod has ended.
    own: OwnPodStatus | None = None


@functools.lru_cache(4096)
def quantity(text: str, scale: int = 1) -> int:
    """Parse a quantity, rounding up as the API server does."""
    if not (match := _QUANTITY.fullmatch(text)):
        raise ValueError(f"{text[:40]!r} is not a quantity")
    number, exponent, unit = match.groups()
    amount = Decimal(number).scaleb(max(min(int(exponent or 0), 99), -99)) * _SCALES[unit or " "]
    return min(math.ceil(amount * scale), _LARGEST)


def _room(amounts: Mapping[str, str], gpu: str) -> Resources:
    get = amounts.get
    cpus = quantity(get("cpu", "0"), WHOLE)
    memory = quantity(get("memory", "0"))
    return Resources(cpus, memory, quantity(get(gpu, "0")) * WHOLE)


def kube_node(found: NodeObject, settings: KubernetesSettings) -> KubernetesNode:
    meta, status = found.metadata, found.status
    node = Node(
        meta.name,
        _room(status.allocatable, settings.gpu_resource),
        meta.uid,
        runtimes=(DOCKER,),
        address=next((each.address for each in status.addresses if each.type == "InternalIP"), ""),
        site=meta.labels.get("topology.kubernetes.io/zone", ""),
        labels=meta.labels,
    )
    closed = ["it is cordoned"] if found.spec.unschedulable else []
    closed += [
        f"it has the taint {each.key}"
        for each in found.spec.taints
        if each.effect in _CLOSING_EFFECTS and each.key not in settings.tolerate
    ]
    if (system := meta.labels.get("kubernetes.io/os", "linux")) != "linux":
        closed.append(f"it runs {system}")
    ready = any((each.type, each.status) == ("Ready", "True") for each in status.conditions)
    return KubernetesNode(
        node, ready, next(iter(closed), ""), quantity(status.allocatable.get("pods", "0"))
    )


def pod(found: PodObject, gpu: str, owner: str, namespace: str) -> Pod:
    meta, spec, status = found.metadata, found.spec, found.status
    ended = status.phase in ("Succeeded", "Failed")
    claim = None if ended else Claim(_requests(found, gpu), _ports(spec))
    ours = meta.namespace == namespace and meta.labels.get(OWNER) == owner
    # The name must match too, since a copy such as `kubectl debug` makes is not ours.
    ours = ours and meta.name == pod_name(
        meta.annotations.get(CONTAINER, ""), meta.annotations.get(TASK, "")
    )
    return Pod(
        f"{meta.namespace}/{meta.name}", spec.node_name, claim, _own(found) if ours else None
    )


def pod_name(container: str, task: str) -> str:
    name = re.sub("[^a-z0-9]+", "-", container.rpartition(".")[0][:24].lower()).strip("-")
    return f"{name or 'c'}-{task.replace('.', '-')}"


def _own(found: PodObject) -> OwnPodStatus:
    meta, status = found.metadata, found.status
    main = next((each for each in found.spec.containers if each.name == MAIN), _Container(MAIN))
    disruptions = (
        each.message or each.reason
        for each in status.conditions
        if (each.type, each.status) == ("DisruptionTarget", "True")
    )
    return OwnPodStatus(
        meta.annotations[TASK],
        meta.annotations[CONTAINER],
        next(
            (each.state for each in status.container_statuses if each.name == MAIN),
            ContainerState(),
        ),
        status.reason,
        status.message,
        next(disruptions, ""),
        meta.deletion_timestamp is not None,
        bool(found.spec.active_deadline_seconds),
        main.tty,
        main.stdin,
    )


def _requests(found: PodObject, gpu: str) -> Resources:
    """Count a pod's requests as kube-scheduler does: its peak need, plus its overhead."""
    spec, status = found.spec, found.status
    statuses = (*status.container_statuses, *status.init_container_statuses)
    held = {
        each.name: _room(each.allocated_resources, gpu).at_least(
            _room(each.resources.requests, gpu)
        )
        for each in statuses
        if each.allocated_resources or each.resources.requests
    }
    is_infeasible = _resize_is_infeasible(status)

    def asked(each: _Container) -> Resources:
        """A container that is being resized counts as the larger of its old and its new size."""
        # The container will never get the size in its spec.
        if is_infeasible and each.name in held:
            return held[each.name]
        return _room(each.resources.requests, gpu).at_least(held.get(each.name, NOTHING))

    sidecars = at_start = NOTHING
    for each in spec.init_containers:
        at_start = at_start.at_least(sidecars + asked(each))
        if each.restart_policy == "Always":
            sidecars += asked(each)
    most = sum(map(asked, spec.containers), sidecars).at_least(at_start)
    if spec.resources.requests:
        most = most.at_least(_room(spec.resources.requests, gpu))
    return most + _room(spec.overhead, gpu) if spec.overhead else most


def _resize_is_infeasible(status: _PodStatus) -> bool:
    reasons = [each.reason for each in status.conditions if each.type == "PodResizePending"]
    return "Infeasible" in (*reasons, status.resize)


def _ports(spec: _PodSpec) -> tuple[Port, ...]:
    sidecars = (each for each in spec.init_containers if each.restart_policy == "Always")
    return tuple(
        Port(
            port.host_port, port.protocol.lower(), "" if port.address == "0.0.0.0" else port.address
        )
        for each in (*spec.containers, *sidecars)
        for port in each.ports
        if port.host_port
    )
