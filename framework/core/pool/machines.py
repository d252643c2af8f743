"""The machines that the pool has, and what they have cost.

    ORDERED --> BOOTING --joins--> RUNNING <--> LEAVING --> DESTROYING --> gone
       '-----------'------------------'---- never joins, silent, or unlisted ---^

A machine is stored before it is asked for, under the name that its node and its tag will have.
So after a crash it is asked for again by that name, which buys no second one.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum

from msgspec.structs import replace

from stower.common.model.values import Value
from stower.common.runtime.step import Context
from stower.framework.core.model.events import Effect

HOUR = 3600.0


class Stage(Enum):
    ORDERED = "ordered"
    BOOTING = "booting"
    RUNNING = "running"
    LEAVING = "leaving"  # It is drained, and goes when it is empty.
    DESTROYING = "destroying"


class MachineRecord(Value, frozen=True):
    """Stored in "machines"."""

    name: str
    type: str
    price: int  # In millionths, for an hour.
    since: float
    stage: Stage = Stage.ORDERED
    id: str = ""  # The provider's.
    zone: str = ""
    meant: tuple[str, ...] = ()  # Until it joins: the ids of the containers that it is for.
    held: bool = False  # By an operator.
    doomed: bool = False
    cause: str = ""  # Of its going.


class PoolRecord(Value, frozen=True):
    """Stored in "pool"."""

    spent: float = 0.0  # On the machines that are gone, in millionths.
    bought: int = 0
    quota: int = 0  # How many machines there were when the provider last refused one. 0 if unknown.
    estimate: int = 0  # The operator's. A new one takes the place of what was learned.


@dataclass(slots=True, eq=False)
class Machine:
    record: MachineRecord
    in_doubt: bool = True  # A call to create it may have worked.
    seen: bool = False  # In a listing, or as a node.
    listed: bool = False  # Ever.
    unlisted: bool = False  # It should have been in the last listing, and was not.
    away_since: float | None = None
    idle_since: float | None = None
    destroy_at: float = 0.0  # When the provider may next be asked to.
    destroyed: bool = False  # It has been asked, and has agreed.

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def is_coming(self) -> bool:
        return self.record.stage in (Stage.ORDERED, Stage.BOOTING)

    @property
    def is_going(self) -> bool:
        return self.record.stage in (Stage.LEAVING, Stage.DESTROYING)


class Machines:
    def __init__(
        self, context: Context[Effect], saved: Mapping[str, MachineRecord], books: PoolRecord
    ) -> None:
        self._context = context
        self.by_name = {name: Machine(record) for name, record in saved.items()}
        self.books = books

    def __iter__(self) -> Iterator[Machine]:
        return iter(list(self.by_name.values()))

    def __len__(self) -> int:
        return len(self.by_name)

    @property
    def hourly(self) -> int:
        return sum(each.record.price for each in self.by_name.values())

    def cost(self, machine: Machine, now: float) -> float:
        record = machine.record
        return record.price * max(now - record.since, 0) / HOUR if record.id else 0.0

    def spent(self, now: float) -> float:
        return self.books.spent + sum(self.cost(each, now) for each in self)

    def add(self, record: MachineRecord) -> Machine:
        machine = self.by_name[record.name] = Machine(record, in_doubt=False)
        self._context.write("machines", record.name, record)
        return machine

    def change(self, machine: Machine, **changes: object) -> None:
        if changes.get("id") and not machine.record.id:
            self.note(bought=self.books.bought + 1)
        if (record := replace(machine.record, **changes)) != machine.record:
            machine.record = record
            self._context.write("machines", record.name, record)

    def remove(self, machine: Machine) -> None:
        self.note(spent=self.books.spent + self.cost(machine, self._context.now))
        del self.by_name[machine.name]
        self._context.write("machines", machine.name, None)

    def note(self, **changes: object) -> None:
        if (books := replace(self.books, **changes)) != self.books:
            self.books = books
            self._context.write("pool", "pool", books)
