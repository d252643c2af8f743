"""What has become of a container. A status keeps three things apart:

- `desired` is what the user wants: run, stop or remove.
- `run` is the current run. It has one class for each phase, with the data of that phase alone.
- `result` says how the last run ended.

`transitions.py` lists the moves from one phase to another.
"""

import math
from enum import Enum
from typing import ClassVar

from stower.common.model.protocol import SIGKILL, FreezerState, Idleness, RunUsage, Suspension
from stower.common.model.resources import NO_CLAIM, NOTHING, Claim, Resources
from stower.common.model.values import EMPTY, Payload, Value
from stower.framework.core.model.outcomes import Outcome
from stower.framework.core.model.shared import Slot


class Desired(Enum):
    RUN = "run"
    STOP = "stop"
    REMOVE = "remove"

    __hash__ = object.__hash__  # An Enum's own hash is written in Python, and is slow.


class Phase(Enum):
    CREATED = "created"
    INSTALLING = "installing"
    BLOCKED = "blocked"
    QUEUED = "queued"
    LAUNCHING = "launching"
    RUNNING = "running"
    RESTARTING = "restarting"
    EXITED = "exited"

    __hash__ = object.__hash__  # An Enum's own hash is written in Python, and is slow.


# Users are told that a blocked container is queued, and are not told of an installation.
PUBLIC_PHASES = tuple(each for each in Phase if each not in (Phase.INSTALLING, Phase.BLOCKED))
_AT_REST = (Phase.CREATED, Phase.INSTALLING, Phase.EXITED)
_WAITING = (Phase.BLOCKED, Phase.QUEUED)


class StopReason(Enum):
    USER = "user"
    TIME_LIMIT = "time-limit"
    IDLE = "idle"
    EVICTION = "eviction"  # A preemption, a drain or a spot notice. The container runs again.
    DEPENDENCY = "dependency"  # Its gang has failed, or a container that it shares with has moved.
    GANG_RETRY = "gang-retry"  # Its gang's launch is called off or has failed, and may be repeated.


class SuspendCause(Enum):
    USER = "user"
    PREEMPTION = "preemption"
    IDLE = "idle"


class Stop(Value, frozen=True):
    """One order to end a run. A run may have several, and the earliest deadline decides."""

    reason: StopReason
    at: float = 0.0
    signal: int = 0  # 0 stands for the container's own stop signal.
    grace: float | None = None  # SIGKILL follows after so many seconds, or with None never.
    message: str = ""  # This becomes the error of the result.

    @property
    def deadline(self) -> float:
        if self.signal == SIGKILL:
            return self.at
        return math.inf if self.grace is None else self.at + self.grace


class Run(Value, frozen=True, tag_field="phase", tag=str.lower):
    phase: ClassVar[Phase]


class Created(Run, frozen=True):
    phase = Phase.CREATED


class Installing(Run, frozen=True):
    """A task is putting the container's files on a node, and will not run it."""

    phase = Phase.INSTALLING
    task: str


class Blocked(Run, frozen=True):
    """The container has been started, but may not compete for room yet. It holds nothing."""

    phase = Phase.BLOCKED
    after: tuple[str, ...] = ()  # The ids of the containers of its project that must start first.
    deferred: bool = False  # It waits for an `--after`, a `--not-before` or the pause of a retry.


class Queued(Run, frozen=True):
    phase = Phase.QUEUED


class OnNode(Run, frozen=True):
    """The phases in which a task claims room on a node."""

    task: str
    claim: Claim = NO_CLAIM
    stops: tuple[Stop, ...] = ()
    gang_attempt: str = ""  # The members of a gang that were launched together share this id.


class Launching(OnNode, frozen=True):
    phase = Phase.LAUNCHING
    released: bool = False  # Every member of its gang has been told to start.


class Running(OnNode, frozen=True):
    phase = Phase.RUNNING
    deadline: float = 0.0  # When its time limit ends, by the framework's clock. 0 if it has none.
    pid: int = 0
    warned: bool = False  # It has been sent the signal of `--warn`.
    paused: bool = False
    signals: tuple[int, ...] = ()  # These are sent once, when its unreachable node returns.
    idleness: Idleness = Idleness.ACTIVE
    suspension: Suspension | None = None  # `lifecycle/suspensions.py` explains these four.
    resumes: bool = False  # Once it is frozen, it waits in the queue for its room.
    frozen_at: float = 0.0  # Its time limit has rested since then. 0 unless it is suspended.
    frozen_seconds: float = 0.0  # Its earlier suspensions have lasted so long.
    resized_at: float = 0.0  # Its size was last changed then. 0 if it never was.
    earlier_size: Resources = NOTHING  # This was its mean size until then.

    @property
    def freezer_state(self) -> FreezerState:
        return self.suspension.state if self.suspension else FreezerState.THAWED

    def suspended_seconds(self, now: float) -> float:
        return self.frozen_seconds + (max(now - self.frozen_at, 0) if self.frozen_at else 0)

    def mean_size(self, size: Resources, started_at: float, now: float) -> Resources | None:
        """Return the mean over time of a run that was resized, and whose last size is `size`."""
        before, since = max(self.resized_at - started_at, 0), max(now - self.resized_at, 0)
        if not (self.resized_at and before):
            return None
        earlier, part = self.earlier_size, before / (before + since)
        return Resources(
            round(part * earlier.milli_cpus + (1 - part) * size.milli_cpus),
            round(part * earlier.memory + (1 - part) * size.memory),
            size.milli_gpus,
        )

    @property
    def whole_claim(self) -> Claim:
        """The room that it takes when it is not suspended."""
        return self.suspension.claim if self.suspension else self.claim


class Restarting(Run, frozen=True):
    """The container waits out the pause before its restart policy starts it again.

    A member of a gang waits here for the others' runs to end, since the gang may run again.
    """

    phase = Phase.RESTARTING
    gang_attempt: str = ""


class Exited(Run, frozen=True):
    phase = Phase.EXITED


AnyRun = Created | Installing | Blocked | Queued | Launching | Running | Restarting | Exited


class Result(Value, frozen=True):
    outcome: Outcome
    exit_code: int = 0
    error: str = ""
    node: str = ""
    started_at: float = 0.0  # 0 if the run ended before its process began.
    finished_at: float = 0.0
    queued_at: float = 0.0
    attempt: int = 1
    gang_attempt: str = ""
    usage: RunUsage | None = None
    suspended_seconds: float = 0.0
    mean_size: Resources | None = None  # Only a run that was resized has this.


class Binding(Value, frozen=True):
    """The node that has a container's task, or else its files."""

    node: str = ""
    instance: str = ""
    has_files: bool = False  # The container then runs on no other node.
    devices: tuple[int, ...] = ()  # The GPUs that its files were created with.
    gpu_ids: tuple[str, ...] = ()  # The same cards by UUID, which outlasts a renumbering.


class EarlierAttempt(Value, frozen=True):
    """A stopped container that a retry or a move has left on its node, for its logs."""

    number: int
    key: str
    node: str
    instance: str


class Observed(Value, frozen=True):
    """What a node last reported of the container's process. This outlasts the run."""

    task: str = ""  # This is kept only where each run has files and logs of its own.
    started_at: float = 0.0
    oom_killed: bool = False
    health: str = ""
    details: Payload = EMPTY
    lost: bool = False  # The node no longer knew of that run, but may yet find it.


class Choice(Value, frozen=True):
    """Why a container was placed where it was."""

    ground: str = ""  # This names a strategy, or the rule that went before the strategy.
    free: Resources = NOTHING  # The node had this much free just before.
    flavor: str = ""
    site: str = ""  # This is set only for the member of a group that is split among sites.


class Status(Value, frozen=True):
    """This is stored in the table "statuses"."""

    desired: Desired = Desired.STOP
    run: AnyRun = Created()
    result: Result | None = None

    binding: Binding = Binding()
    observed: Observed = Observed()
    choice: Choice = Choice()
    price: int = 0  # Its last launch took a part of a pool's machine: millionths, for an hour.
    slot: Slot | None = None  # A container with sticky volumes takes a slot at its first start.
    claimed: tuple[tuple[str, str], ...] = ()  # Each sticky volume's given name, and its own.

    turn: int = 0  # Its place in the queue, among the containers of its priority.
    queued_at: float = 0.0
    attempts: int = 0  # This numbers its tasks, of which some are dropped before they run.
    runs: int = 0  # So many of its runs have ended, and each has a record in the history.
    attempt: int = 1  # This is STOWER_ATTEMPT. Each retry or move adds one.
    earlier: tuple[EarlierAttempt, ...] = ()
    retries_used: int = 0
    retry_at: float = 0.0  # The pause before its next retry lasts until this time.
    conditions_met: bool = False  # Each `--after` has held since its user last started it.
    is_suspended_by_user: bool = False  # It neither runs nor starts until it is resumed.
    restarts: int = 0
    quick_exits: int = 0  # Each one in a row lengthens the pause before a restart.
    preemptions: int = 0

    readers: int = 0  # Automatic removal waits for these streams of its output.
    broken_link: str = ""  # Why it can never start again, once a container that it uses has moved.
    remove_volumes: bool = False
    hidden: bool = False  # It is gone for its user, but its node has yet to confirm the removal.

    unverified: bool = False  # This status is from a backup, and nodes may know of a later one.
    recovered: bool = False  # It was created after that backup, so only its node has its config.

    @property
    def phase(self) -> Phase:
        return self.run.phase

    @property
    def public_phase(self) -> Phase:
        phase = self.run.phase
        if phase is Phase.INSTALLING:
            return Phase.EXITED if self.finished_at else Phase.CREATED
        return Phase.QUEUED if phase is Phase.BLOCKED else phase

    @property
    def is_active(self) -> bool:
        """Whether it has been started and has not ended. Docker calls that running."""
        return self.run.phase not in _AT_REST

    @property
    def is_at_rest(self) -> bool:
        """Unlike `not is_active`, this is false between a run and the retry that follows it."""
        return self.run.phase in _AT_REST and self.desired is not Desired.RUN

    @property
    def is_waiting(self) -> bool:
        return self.run.phase in _WAITING

    @property
    def is_starting(self) -> bool:
        return self.run.phase in _WAITING or self.run.phase is Phase.LAUNCHING

    @property
    def awaits_run(self) -> bool:
        """Whether the current attempt has a run before it, and none under way."""
        return self.is_starting and not self.hidden

    @property
    def node(self) -> str:
        return self.binding.node

    @property
    def has_files(self) -> bool:
        return self.binding.has_files

    @property
    def task(self) -> str:
        return self.run.task if isinstance(self.run, (OnNode, Installing)) else ""

    @property
    def claim(self) -> Claim:
        return self.run.claim if isinstance(self.run, OnNode) else NO_CLAIM

    @property
    def stops(self) -> tuple[Stop, ...]:
        return self.run.stops if isinstance(self.run, OnNode) else ()

    @property
    def first_stop(self) -> Stop | None:
        return min(self.stops, key=lambda stop: stop.deadline, default=None)

    def is_stopping_for(self, reason: StopReason) -> bool:
        return any(stop.reason is reason for stop in self.stops)

    @property
    def after(self) -> tuple[str, ...]:
        return self.run.after if isinstance(self.run, Blocked) else ()

    @property
    def last_attempt_with_logs(self) -> int:
        """This is an earlier attempt if the current one has not begun, as before a retry."""
        result = self.result
        has_run = bool(result and result.started_at and result.attempt == self.attempt)
        has_begun = self.has_files or (has_run and not self.is_starting)
        return self.earlier[-1].number if self.earlier and not has_begun else self.attempt

    @property
    def is_deferred(self) -> bool:
        return isinstance(self.run, Blocked) and self.run.deferred

    @property
    def gang_attempt(self) -> str:
        return self.run.gang_attempt if isinstance(self.run, (OnNode, Restarting)) else ""

    @property
    def gang_has_started(self) -> bool:
        """Whether it is part of an attempt whose members have all been told to start."""
        is_gated = isinstance(self.run, Launching) and not self.run.released
        return bool(self.gang_attempt) and not is_gated

    @property
    def awaits_gang(self) -> bool:
        return isinstance(self.run, Restarting) and bool(self.run.gang_attempt)

    @property
    def paused(self) -> bool:
        """Docker's clients are told that a suspended container is paused."""
        return isinstance(self.run, Running) and (self.run.paused or bool(self.run.frozen_at))

    @property
    def freezer_state(self) -> FreezerState:
        return self.run.freezer_state if isinstance(self.run, Running) else FreezerState.THAWED

    @property
    def suspend_cause(self) -> SuspendCause | None:
        """Why it is suspended, or is about to be. The user's own wish outranks the others."""
        run = self.run
        if self.is_suspended_by_user and self.is_active:
            return SuspendCause.USER
        if not isinstance(run, Running) or not run.suspension:
            return None
        is_suspended = run.frozen_at or run.freezer_state is FreezerState.FREEZING
        return SuspendCause(run.suspension.cause) if is_suspended else None

    @property
    def awaits_thaw(self) -> bool:
        """Whether it is suspended, and competes for the room to go on."""
        run = self.run
        if not (isinstance(run, Running) and run.resumes) or run.stops or self.unverified:
            return False
        return run.freezer_state is FreezerState.FROZEN and self.desired is Desired.RUN

    @property
    def is_in_queue(self) -> bool:
        return self.is_waiting or self.awaits_thaw

    @property
    def started_at(self) -> float:
        return self.observed.started_at

    @property
    def finished_at(self) -> float:
        return self.result.finished_at if self.result else 0.0

    @property
    def outcome(self) -> Outcome | None:
        """How the container has ended. This is None while it may yet run, or run again."""
        return self.result.outcome if self.result and self.is_at_rest else None

    @property
    def exit_code(self) -> int:
        return self.result.exit_code if self.result and not isinstance(self.run, Running) else 0

    @property
    def launch_error(self) -> str:
        """Why it has ended without a run, after its start had been answered as a success."""
        result = self.result
        has_no_run = result is not None and result.finished_at and not result.started_at
        is_unwanted = self.outcome not in (None, Outcome.STOPPED)
        return self.error if has_no_run and is_unwanted else ""

    @property
    def error(self) -> str:
        return self.result.error if self.result and not isinstance(self.run, Running) else ""
