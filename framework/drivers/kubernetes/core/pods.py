"""Brings our pods in line with the framework's tasks, and reports other pods as claims."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from stower.common.model.protocol import Task, TaskState
from stower.common.model.resources import Claim
from stower.common.model.values import Value
from stower.common.runtime.step import Context, back_off
from stower.framework.drivers.foreign.core.cluster_cache import ClusterCache
from stower.framework.drivers.foreign.core.runs import Run, Runs
from stower.framework.drivers.kubernetes.core import outcomes
from stower.framework.drivers.kubernetes.core.events import Answered, Create, Delete, Expire
from stower.framework.drivers.kubernetes.core.nodes import ALL, Nodes
from stower.framework.drivers.kubernetes.core.objects import Pod, pod_name

FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.25, 30.0
# An error with one of these texts refuses every pod for now, and not just one pod for good.
_NAMESPACE_REFUSALS = (
    "exceeded quota",
    "status unknown for quota",
    "cannot create resource",
    "is being terminated",
    "error looking up service account",
)


@dataclass(slots=True, eq=False)
class _PendingCall:
    order: Create | Expire | Delete
    failures: int = 0


class Pods:
    def __init__(
        self, context: Context[Value], cache: ClusterCache, nodes: Nodes, runs: Runs
    ) -> None:
        self._context = context
        self._cache = cache
        self._nodes = nodes
        self._runs = runs
        self.namespace = ""
        self.known: dict[str, Pod] = {}
        self._creations: dict[str, _PendingCall] = {}  # The creates that await an answer, by task.
        # The latest stop of each pod, until the pod is gone.
        self._stops: dict[str, _PendingCall] = {}
        self._expected: list[Run] = []

    def key(self, run: Run) -> str:
        return f"{self.namespace}/{pod_name(run.container, run.task)}"

    def launch(self, task: Task, run: Run) -> None:
        self._creations[run.task] = pending = _PendingCall(Create(task, run.node))
        self._nodes.count(run.node, self.key(run), True)
        self._context.emit(pending.order)

    def listing_began(self) -> None:
        self._expected = [
            run for run in self._runs.live.values() if run.task not in self._creations
        ]

    def listed(self, pods: tuple[Pod, ...]) -> None:
        present = {pod.key for pod in pods}
        for pod in [pod for key, pod in self.known.items() if key not in present]:
            self.deleted(pod)
        for pod in pods:
            self.seen(pod)
        expected, self._expected = self._expected, []
        for run in expected:
            if not run.ended and self.key(run) not in present:
                self._runs.vanished(run, "its pod is gone")

    def seen(self, pod: Pod) -> None:
        # This is a new pod with the old one's name.
        if (old := self.known.get(pod.key)) and old.node != pod.node:
            self.deleted(old)
        self.known[pod.key] = pod
        self._follow(pod)
        self._review(pod)
        if pod.claim is None and pod.own is None:
            del self.known[pod.key]

    def deleted(self, pod: Pod) -> None:
        self.known.pop(pod.key, None)
        self._follow(pod, deleted=True)
        self._stops.pop(pod.key, None)
        self._record_claim(pod, None)

    def review(self, run: Run) -> None:
        if pod := self.known.get(key := self.key(run)):
            self._review(pod)
        elif run.ended:
            self._nodes.count(run.node, key, False)
        if run.ended and run.started_at:  # The run's end may have made room in a quota.
            self._nodes.resume(ALL)

    def _follow(self, pod: Pod, deleted: bool = False) -> None:
        if not (pod.own and (run := self._runs.live.get(pod.own.task))):
            return
        own = replace(pod.own, deleting=True) if deleted else pod.own
        is_full = self._cache.resources[run.node].excess or not self._nodes.slots(run.node)
        is_explained = is_full and outcomes.lacked_room(own)
        outcomes.follow(self._runs, run, own, pod_ended=deleted or pod.claim is None)
        if run.started_at:
            self._nodes.reset_backoff(run.node)
        elif run.ended and outcomes.was_refused(run, own) and not is_explained:
            self._nodes.pause(run.node, f"it has refused a pod: {own.reason or 'deleted'}")

    def _review(self, pod: Pod) -> None:
        own = pod.own
        run = self._runs.live.get(own.task) if own else None
        if run and pod.claim:  # An admission controller may have made the pod larger than its task.
            self._record_claim(pod, Claim(pod.claim.resources.beyond(run.claim.resources)))
        else:
            self._record_claim(pod, pod.claim)
        if own is None:
            return
        last = self._runs.last.get(own.container)
        if run is None:
            if not (last and last.task == own.task):
                self._stop(pod, Delete(pod.key, 1))
            elif pod.claim and not (own.has_deadline or own.deleting):
                # The task has ended, but other containers in its pod still run.
                self._stop(pod, Expire(pod.key))
        elif run.grace == run.own_grace and run.started_at:
            self._stop(pod, Expire(pod.key))
        elif run.grace is not None:
            # With a grace of 0, the pod would be gone before its process is.
            self._stop(pod, Delete(pod.key, max(run.grace, 1) if run.started_at else 1))

    def _record_claim(self, pod: Pod, claim: Claim | None) -> None:
        self._cache.set_other(pod.node, pod.key, claim)
        self._nodes.count(pod.node, pod.key, claim is not None)

    def _stop(self, pod: Pod, order: Expire | Delete) -> None:
        old = self._stops[pod.key].order if pod.key in self._stops else None
        if order != old and not (isinstance(old, Delete) and isinstance(order, Expire)):
            self._stops[pod.key] = _PendingCall(order)
            self._context.emit(order)

    def answered(self, answer: Answered) -> None:
        order, status = answer.order, answer.status
        if isinstance(order, Create):
            self._created(order, answer)
        elif not (200 <= status < 300 or status == 404) and (pending := self._stops.get(order.pod)):
            self._retry_later(pending, lambda: self._stops.get(order.pod) is pending)

    def _created(self, order: Create, answer: Answered) -> None:
        task, status, message = order.task.id, answer.status, answer.message
        pending = self._creations.pop(task)
        run = self._runs.live.get(task)
        if 200 <= status < 300 or (status == 409 and "already exists" in message):
            self._nodes.reset_backoff(ALL)
        elif run is None or self.key(run) in self.known:
            return
        elif pending.failures or not 400 <= status < 500 or status in (401, 408, 409, 429):
            self._retry_create(pending, run, answer)
        else:
            self._refused(run, answer)

    def _retry_create(self, pending: _PendingCall, run: Run, answer: Answered) -> None:
        """Retry a create that may have worked, which the pod's fixed name makes safe.

        If the create is given up and the pod appears after all, it is deleted as an orphan.
        """
        if run.grace is not None:
            self._runs.vanished(run, "it was stopped before its pod was made")
        elif answer.status in (400, 403, 404, 413, 422) and pending.failures > 2:
            # If an earlier attempt had created the pod, the watch would have shown it by now.
            self._refused(run, answer)
        else:
            self._nodes.pause(ALL, f"pods cannot be created: {answer.message}")
            self._creations[run.task] = pending
            self._retry_later(pending, lambda: True)

    def _refused(self, run: Run, answer: Answered) -> None:
        for_now = answer.status == 404 or any(
            each in answer.message for each in _NAMESPACE_REFUSALS
        )
        if for_now:
            cause = answer.message.partition("is forbidden: ")[2] or answer.message
            self._nodes.pause(ALL, f"pods cannot be created: {cause}")
        self._runs.end(run, TaskState.DROPPED if for_now else TaskState.FAILED, answer.message)

    def _retry_later(self, pending: _PendingCall, is_wanted: Callable[[], bool]) -> None:
        def send() -> None:
            if is_wanted():
                self._context.emit(pending.order)

        pending.failures += 1
        pause = back_off(pending.failures, FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS)
        self._context.after(pause, pending, send)
