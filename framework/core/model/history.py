"""The record of a run, which outlives its container."""

from stower.common.model.protocol import RunUsage
from stower.common.model.resources import Resources
from stower.common.model.values import Payload, Value
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.outcomes import Outcome
from stower.framework.core.model.status import Result, Running


class RunRecord(Value, frozen=True, kw_only=True):
    """The core writes this to the table "history", and never reads it back."""

    id: str
    number: int  # A container's first run is 1. A later record with the same number corrects it.
    attempt: int
    job: str  # This is `Definition.job`.
    user: str
    name: str
    array: str
    index: int
    count: int
    gang: str
    gang_size: int
    image: str
    resources: Resources
    node: str
    created_at: float
    queued_at: float
    started_at: float  # 0 if the run ended before its process began.
    finished_at: float
    exit_code: int
    outcome: Outcome
    error: str
    time_limit: float | None = None
    usage: RunUsage | None = None
    suspended_seconds: float = 0.0
    project: str = ""
    price: int = 0  # This is `Status.price`.

    @property
    def key(self) -> str:
        return f"{self.id}/{self.number}"

    @classmethod
    def of(cls, container: ContainerView) -> "RunRecord":
        """Describe the last run that has ended."""
        status = container.status
        assert status.result is not None
        return cls._with_result(container, status.runs, status.result)

    @classmethod
    def so_far(cls, container: ContainerView, now: float) -> "RunRecord":
        """Describe the run of a running container as if it were stopped now."""
        status = container.status
        assert isinstance(status.run, Running)
        result = Result(
            Outcome.STOPPED,
            node=status.node,
            started_at=status.started_at,
            finished_at=now,
            queued_at=status.queued_at,
            attempt=status.attempt,
            suspended_seconds=status.run.suspended_seconds(now),
            mean_size=status.run.mean_size(container.spec.resources, status.started_at, now),
        )
        return cls._with_result(container, status.runs + 1, result)

    @classmethod
    def _with_result(cls, container: ContainerView, number: int, result: Result) -> "RunRecord":
        spec = container.spec
        return cls(
            id=container.id,
            number=number,
            attempt=result.attempt,
            job=container.job,
            user=spec.user,
            name=container.name,
            array=spec.array,
            index=spec.index,
            count=spec.count,
            gang=spec.gang.name if spec.gang else "",
            gang_size=spec.gang.size if spec.gang else 0,
            image=spec.image,
            resources=result.mean_size or spec.resources,
            node=result.node,
            created_at=container.definition.created_at,
            queued_at=result.queued_at,
            started_at=result.started_at,
            finished_at=result.finished_at,
            exit_code=result.exit_code,
            outcome=result.outcome,
            error=result.error,
            time_limit=spec.time_limit,
            usage=result.usage,
            suspended_seconds=result.suspended_seconds,
            project=spec.project,
            price=container.status.price,
        )


class LogTailRecord(Value, frozen=True):
    """The end of a run's log. The core writes this to "log_tails", and never reads it back."""

    id: str
    number: int
    attempt: int
    user: str
    finished_at: float
    tail: Payload

    @classmethod
    def of(cls, run: RunRecord, tail: Payload, now: float) -> "LogTailRecord":
        """The time is ours, so that a node with a wrong clock cannot make a tail expire."""
        return cls(run.id, run.number, run.attempt, run.user, now, tail)
