"""Where each volume is, what it takes of that node's disk, and who may use it now.

    unplaced --plan--> (planned) --launch--> tentative --the container runs--> used
        ^------ the plan or launch fails ---------'

Like other room, a disk's is derived from a set: a volume counts where it is or is planned to be,
and so counts once and is refunded once. One that was used keeps its node until a person says
otherwise, since anywhere else it would be empty.
"""

from collections import Counter
from enum import Enum

from stower.common.model.protocol import DOCKER, HOST, VOLUME, HoldingChanged, runtime_for
from stower.common.model.values import replace
from stower.common.text.units import plural, show_bytes
from stower.framework.core.catalog import Catalog
from stower.framework.core.container import Container, Removal
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.model.events import Outcome, Refusal
from stower.framework.core.model.shared import Access, Key, SharedRecord
from stower.framework.core.placement.filters import broken_constraint
from stower.framework.core.placement.need import Need
from stower.framework.core.ties import Ties

MOST_LEFT = 10
_USERS_OF = {HOST: "host processes", DOCKER: "containers of an engine"}


class State(Enum):
    UNPLACED = "unplaced"
    PENDING = "pending"
    READY = "ready"
    UNREACHABLE = "unreachable"
    LOST = "lost"


class Storage:
    def __init__(self, ledger: Ledger, catalog: Catalog, ties: Ties) -> None:
        self._ledger = ledger
        self._catalog = catalog
        self._ties = ties
        self._booked: dict[Key, tuple[Account, int]] = {}
        self._tentative: dict[Key, None] = {}  # Those that have changed in this step.
        ties.listeners.append(self._book)
        for key in catalog.shared:
            self._book(key)

    def _book(self, key: Key) -> None:
        record, before = self._catalog.shared.get(key), self._booked.pop(key, None)
        if record and record.terms.size and (place := self._ties.place(key)):
            self._booked[key] = (self._ledger.account(place), record.terms.size)
        if (now := self._booked.get(key)) != before:
            if before:
                self._ledger.set_volume(before[0], key, 0)
            if now:
                self._ledger.set_volume(now[0], key, now[1])
        if record and record.tentative:
            self._tentative[key] = None

    def state(self, record: SharedRecord) -> State:
        if not record.node:
            return State.UNPLACED
        account = self._ledger.account(record.node)
        if account.gone:
            return State.LOST
        if not (account.ready and account.node) or record.runtime in account.node.runtimes_down:
            return State.UNREACHABLE
        if record.key in account.holdings:
            return State.READY
        return State.LOST if record.made else State.PENDING

    def resolve(self, need: Need) -> Need:
        """Add what its volumes ask of a node, or else say which one it has to wait for."""
        for key in need.uses:
            if key[0] != VOLUME or (record := self._catalog.shared.get(key)) is None:
                continue
            if waits := self._obstacle(record, need):
                return replace(need, waits=waits)
            terms = record.terms
            if (terms.size or terms.constraints) and not self._ties.place(key):
                constraints = (*need.constraints, *terms.constraints)
                need = replace(need, disk=need.disk + terms.size, constraints=constraints)
        return need

    def _obstacle(self, record: SharedRecord, need: Need) -> str:
        name, node = record.name, record.node
        if self.state(record) is State.LOST:
            gone = self._ledger.account(node).gone
            return (
                f"its volume {name} is lost: {node} "
                f"{'was declared gone' if gone else 'no longer has it'}; "
                f"`stower volumes release {name}` gives it an empty one"
            )
        one_writer = record.access is Access.SINGLE_WRITER
        if one_writer and name in need.writes and (writers := self._ties.writers(record.key)):
            other = writers[0]
            if other.status.removal is Removal.UNCONFIRMED:
                away = "" if self._ledger.account(node).ready else ", which is unreachable"
                return f"its volume {name} is on {node}{away}, and an earlier writer may still run"
            who = "another container" if need.confined and not other.spec.confined else other.name
            return f"its volume {name} takes one writer at a time, and {who} has it"
        return ""

    def check(self, container: Container) -> None:
        """Refuse a use that waiting would not make possible."""
        runtime = runtime_for(container.spec.image)
        for key in container.uses:
            if key[0] != VOLUME or (record := self._catalog.shared.get(key)) is None:
                continue
            if record.terms.access is Access.READ_ONLY and record.name in container.writes:
                message = f"volume {record.name} is read-only: mount it with :ro"
                raise Refusal(Outcome.INVALID, message)
            users = (runtime_for(each.spec.image) for each in self._ties.users(key))
            if (theirs := record.runtime or next(users, runtime)) != runtime:
                raise Refusal(
                    Outcome.INVALID,
                    f"volume {record.name} is for {_USERS_OF[theirs]}, "
                    f"and {_USERS_OF[runtime]} cannot reach its files",
                )

    def check_together(self, gang: list[Container]) -> None:
        for name, count in Counter(name for each in gang for name in each.writes).items():
            record = self._catalog.shared.get((VOLUME, name))
            if count > 1 and record and record.access is Access.SINGLE_WRITER:
                message = f"the gang can never start: volume {name} takes one writer at a time"
                raise Refusal(Outcome.INVALID, message)

    def place(self, record: SharedRecord) -> SharedRecord:
        """On the node with most free disk. Those of one family go to different nodes first."""
        if not self._ledger.complete:
            raise Refusal(Outcome.FAILED, "the master is unreachable")
        causes, able = Counter[str](), []
        for node, account in self._ledger.nodes():
            if account.is_bought:  # It would keep that machine for a container that may never come.
                continue
            if cause := _rules_out(record, account):
                causes[cause] += 1
            else:
                wishes = sum(rule.admits(node) for rule in record.terms.constraints)
                spares = len(account.spares.get(record.family, ()))
                able.append(
                    (-wishes, DOCKER not in node.runtimes, spares, -account.free_disk, node.name)
                )
        if able:
            return replace(record, node=min(able)[-1])
        unsold = [_rules_out(record, each) for each in self._ledger.for_sale]
        if not all(unsold) or not (causes or unsold):
            return record  # It comes to a node with its first container.
        counts = "; ".join(f"{plural(count, 'node')}: {cause}" for cause, count in causes.items())
        counts = "; ".join(filter(None, [counts, *(f"a type: {c}" for c in dict.fromkeys(unsold))]))
        raise Refusal(Outcome.INVALID, f"no node can take volume {record.name}: {counts}")

    def reported(self, change: HoldingChanged) -> None:
        record = self._catalog.shared.get((change.kind, change.id))
        if record is None or record.kind != VOLUME or record.node != change.node:
            return
        if change.holding is not None:
            if not record.made:
                self._catalog.add(replace(record, made=True))
        elif self.state(record) is State.LOST:  # Its node is here, so somebody has removed it.
            if not (record.claim or self._ties.users(record.key)):
                self._catalog.remove(*record.key)
            elif not record.used:
                self._catalog.add(replace(record, made=False))

    def movable(self, container: Container) -> list[SharedRecord]:
        """Its volumes that have a node and nothing on it yet, as they would be without."""
        records = filter(None, (self._catalog.shared.get(key) for key in container.uses))
        return [
            replace(each, node="")
            for each in records
            if each.kind == VOLUME and each.node and not (each.made or self._ties.users(each.key))
        ]

    def node_gone(self, node: str) -> None:
        """Those that never came to be there have nothing to lose.

        A master tells again of each instance that was ever gone. A later one may have a launch.
        """
        for record in self._catalog.bound_to(node):
            launched = any(each.status.node == node for each in self._ties.users(record.key))
            if record.kind == VOLUME and not (record.made or launched):
                self.unplace(record)

    def refund(self) -> None:
        """Take back those whose every launch has failed, unless they were made all the same."""
        changed, self._tentative = self._tentative, {}
        for key in changed:
            record, users = self._catalog.shared.get(key), self._ties.users(key)
            if record and record.tentative and all(u.status.node != record.node for u in users):
                if record.made:
                    self._catalog.add(replace(record, tentative=False))
                else:
                    self.unplace(record)

    def unplace(self, record: SharedRecord) -> None:
        if record.claim and record.tentative:  # It was made up for a launch.
            self._catalog.remove(*record.key)
            return
        self._catalog.add(
            replace(
                record, node="", instance="", runtime="", tentative=False, made=False, used=False
            )
        )

    def release(self, name: str) -> None:
        """End a volume's claim, or else give it up for an empty one. No file is deleted."""
        if (record := self._catalog.shared.get((VOLUME, name))) is None:
            raise Refusal(Outcome.NOT_FOUND, f"No such volume: {name[:300]}")
        if not self._ledger.complete:
            raise Refusal(Outcome.FAILED, "the master is unreachable")
        state = self.state(record)
        if not record.claim and state not in (State.LOST, State.UNREACHABLE):
            message = (
                f"volume {name} is {state.value} and has no claim: there is nothing to release"
            )
            raise Refusal(Outcome.CONFLICT, message)
        for user in self._ties.users(record.key):
            if user.status.node and user.status.removal is not Removal.UNCONFIRMED:
                way = f", or run `stower forget {record.node}`" * (state is State.UNREACHABLE)
                message = f"{user.name} has volume {name} on {record.node}: remove it first{way}"
                raise Refusal(Outcome.CONFLICT, message)
        if record.claim:
            self._catalog.add(replace(record, claim=None, holder="", tentative=False))
        else:
            self._catalog.abandon(name)
            self.unplace(replace(record, left_on=(*record.left_on, record.node)[-MOST_LEFT:]))


def _rules_out(record: SharedRecord, account: Account) -> str:
    if rule := broken_constraint(record.terms.constraints, account):
        return f"the constraint {rule} is not met"
    if not account.ready or account.draining:
        return "drained" if account.ready else "unreachable"
    if account.free_disk < record.terms.size:
        return f"less than {show_bytes(record.terms.size)} of disk is free"
    return ""
