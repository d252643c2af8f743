"""The events that the driver gives its core, and the orders that the core returns."""

from stower.common.model.protocol import Task
from stower.common.model.values import Value
from stower.framework.core.model.events import ClusterLost, DriverCall
from stower.framework.drivers.kubernetes.core.objects import KubernetesNode, Pod


class ListingBegan(Value, frozen=True):
    """The next listing shows every pod whose creation has been answered so far."""

    namespace: str


class Listed(Value, frozen=True):
    kube_nodes: tuple[KubernetesNode, ...]
    pods: tuple[Pod, ...]


class Watched(Value, frozen=True):
    found: KubernetesNode | Pod
    deleted: bool = False


class Create(Value, frozen=True):
    task: Task
    node: str


class Expire(Value, frozen=True):
    """Give a pod a deadline that has passed. Its kubelet then stops it, and its logs stay."""

    pod: str


class Delete(Value, frozen=True):
    pod: str
    grace: int


Order = Create | Expire | Delete


class Answered(Value, frozen=True):
    order: Order
    status: int  # The status is 0 if there was no answer.
    message: str = ""


Event = DriverCall | ClusterLost | ListingBegan | Listed | Watched | Answered
