"""Says why a container waits, or why it never could run."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from difflib import get_close_matches
from typing import NamedTuple

from stower.common.model.protocol import HOST, Node
from stower.common.model.resources import NOTHING, WHOLE
from stower.common.model.values import replace
from stower.common.text.units import plural, show_bytes, show_milli, some
from stower.framework.core.ledger import Account, Ledger
from stower.framework.core.model.options import Split
from stower.framework.core.model.rules import Rule
from stower.framework.core.placement.filters import (
    SHORT_OF_ROOM,
    Obstacle,
    broken_affinity,
    broken_constraint,
    disk_asked,
    named_by,
    never,
    obstacle,
    places,
)
from stower.framework.core.placement.need import Need

MOST_NAMED = 10
ABOUT_TO, NO_NODES = "about to be placed", "no node has joined"
# What is said of one node, and of several.
_PHRASES = {
    Obstacle.NO_RUNTIME: ("has no {runtime} runtime", "have no {runtime} runtime"),
    Obstacle.CONSTRAINT: ("fails the constraint {rule}", "fail the constraint {rule}"),
    Obstacle.AFFINITY: ("fails the affinity {rule}{neighbour}", "fail the affinity {rule}"),
    Obstacle.COMPANY: (
        "does not suit those that share its network or volume",
        "do not suit those that share its network or volume",
    ),
    Obstacle.HOLD: ("is held for {holders}", "are held for {holders}"),
    Obstacle.SPOT: ("is a spot machine", "are spot machines"),
    Obstacle.NO_CARD: ("lacks {cards}", "lack {cards}"),
    Obstacle.ENGINE_LACKS_GPUS: (
        "has an engine that cannot give GPUs",
        "have engines that cannot give GPUs",
    ),
    Obstacle.QUOTA: (
        "has more GPUs than are left of the quota",
        "have more GPUs than are left of the quota",
    ),
    Obstacle.TOO_SMALL: ("is too small", "are too small"),
    Obstacle.SMALL_DISK: ("has less than {disk} of disk", "have less than {disk} of disk"),
    Obstacle.DISK: ("has less than {disk} of disk free", "have less than {disk} of disk free"),
    Obstacle.REGION: (
        "is outside its group's region {region}",
        "are outside its group's region {region}",
    ),
    Obstacle.UNREACHABLE: ("is unreachable", "are unreachable"),
    Obstacle.DRAINING: ("is drained", "are drained"),
    Obstacle.CLOSED: ("is closed ({closed})", "are closed ({first}: {closed})"),
    Obstacle.LEAVING: ("is closed by the pool", "are closed by the pool"),
    Obstacle.FAILED_IT: ("failed to start it", "failed to start it"),
    Obstacle.NO_IMAGE: ("lacks the image {image}", "lack the image {image}"),
    Obstacle.ARCHITECTURE: (
        "is not {architecture}, as the image is",
        "are not {architecture}, as the image is",
    ),
    Obstacle.COPY_FAILED: ("could not be given the image {image}{copy_failure}",) * 2,
    Obstacle.COPIES_BUSY: (
        "waits for its turn to be given the image {image}",
        "wait for their turn to be given the image {image}",
    ),
    Obstacle.NOT_HELD: ("lacks its {held}", "lack its {held}"),
    Obstacle.RUNTIME_DOWN: ("has lost its engine", "have lost their engines"),
    Obstacle.FAILING: ("is failing launches{failing}", "are failing launches{failing}"),
    Obstacle.PORT: ("has port {port} taken", "have port {port} taken"),
    Obstacle.DEVICE: ("has the GPUs taken that it {wants_cards}",) * 2,
    Obstacle.WITHHELD: ("is offered to another framework", "are offered to other frameworks"),
}


class Finding(NamedTuple):
    """Nodes that are ruled out by the same thing."""

    obstacle: Obstacle
    accounts: list[Account]
    text: str
    details: dict[str, str]  # For the nearest few, by name.
    most_free: int  # Of what they are short of.


class Survey:
    """What rules out each node, as of the moment at which it is made."""

    def __init__(
        self,
        need: Need,
        ledger: Ledger,
        held_for: Callable[[Account], str] = lambda _: "",
        site: str | None = None,
        homes: Collection[Account] | None = None,
    ) -> None:
        self.need = need
        self._holders: dict[Account, str] = {}
        groups: dict[Obstacle, dict[Rule | None, list[Account]]]
        groups = defaultdict(lambda: defaultdict(list))
        if need.node:
            accounts = [ledger.account(need.node)]
        elif site is None:
            accounts = [each for each in ledger.accounts.values() if each.node]
        else:
            accounts = list(ledger.sites[site])
        for account in () if need.waits else accounts:
            found = obstacle(need, account)
            if found is None and homes is not None and account not in homes:
                found = Obstacle.COMPANY
            if found in (None, Obstacle.WITHHELD) and (holder := held_for(account)):
                found, self._holders[account] = Obstacle.HOLD, holder
            if found is not None:
                groups[found][self._rule(found, account)].append(account)
        # The later an obstacle comes, the nearer its nodes are to being of use.
        self.causes = [
            self._finding(found, group)
            for found in reversed(Obstacle)
            for group in groups.get(found, {}).values()
        ]

    def _finding(self, found: Obstacle, accounts: list[Account]) -> Finding:
        short = found in SHORT_OF_ROOM
        accounts.sort(key=lambda each: each.name)
        if short:
            accounts.sort(key=lambda each: -self._free(found, each))
        details = {each.name: self._detail(found, each) for each in accounts[:MOST_NAMED]}
        most = self._free(found, accounts[0]) if short else 0
        return Finding(found, accounts, self._say(found, accounts), details, most)

    def _detail(self, found: Obstacle, account: Account) -> str:
        if found in SHORT_OF_ROOM:
            return f"{account.book.free} free"
        if found in (Obstacle.DISK, Obstacle.SMALL_DISK):
            return f"{show_bytes(account.free_disk)} of disk free"
        if found is Obstacle.TOO_SMALL:
            return f"{account.book.capacity} in all"
        if found is Obstacle.CONSTRAINT and account.node and (rule := self._rule(found, account)):
            values = rule.values_on(account.node)
            return f"{rule.key}={values[0]}" if values else f"no {rule.key}"
        return self._say(found, [account]).removeprefix(f"{account.name} ")

    def _rule(self, found: Obstacle, account: Account) -> Rule | None:
        if found is Obstacle.CONSTRAINT:
            return broken_constraint(self.need.constraints, account)
        return broken_affinity(self.need, account) if found is Obstacle.AFFINITY else None

    def _say(self, found: Obstacle, accounts: list[Account]) -> str:
        need, first, several = self.need, accounts[0], len(accounts) > 1
        if found in SHORT_OF_ROOM:
            return self._shortage(found, accounts)
        rule = self._rule(found, first)
        neighbour = (
            next(named_by(rule, first), None) if rule and found is Obstacle.AFFINITY else None
        )
        phrase = _PHRASES[found][several].format(
            runtime=need.runtime,
            first=first.name,
            closed=first.closed,
            failing="" if need.confined else f" ({first.last_failure})",  # It may be about another.
            port=first.book.taken_port(need.ports),
            cards=_show_cards(need),
            wants_cards="was created with" if need.devices else "asks for",
            image=need.local_image,
            architecture=need.image_architecture,
            copy_failure=(
                f" ({first.failed_images[need.image_key]})" if found is Obstacle.COPY_FAILED else ""
            ),
            held=" or ".join(" ".join(key) for key in need.must_hold),
            rule=rule,
            disk=show_bytes(disk_asked(need)),
            region=need.region or "(none)",
            neighbour=f" (it has {neighbour.name})" if neighbour else "",
            holders=some(list(dict.fromkeys(self._holders.get(each, "") for each in accounts))),
        )
        return f"{plural(len(accounts), 'node') if several else first.name} {phrase}"

    def _shortage(self, found: Obstacle, accounts: list[Account]) -> str:
        asked = self.need.resources
        most = self._free(found, accounts[0])
        if found is Obstacle.MEMORY:
            needs, has = f"{show_bytes(asked.memory)} of memory", show_bytes(most)
        elif found is Obstacle.CPUS:
            needs, has = f"{show_milli(asked.milli_cpus)} CPU", show_milli(most)
        elif self.need.all_gpus:
            needs, has = "all GPUs of a node", show_milli(most)
        else:
            needs, has = f"{show_milli(asked.milli_gpus)} GPU", show_milli(most)
        who = (
            f"{len(accounts)} nodes have at most"
            if len(accounts) > 1
            else f"{accounts[0].name} has"
        )
        return f"needs {needs}, {who} {has} free"

    def _free(self, found: Obstacle, account: Account) -> int:
        """Of GPUs: the whole ones, or for a part of one the largest gap."""
        book = account.book
        if found is not Obstacle.GPUS:
            return book.free.memory if found is Obstacle.MEMORY else book.free.milli_cpus
        whole = self.need.resources.milli_gpus >= WHOLE
        usable = WHOLE * len(book.free_devices()) if whole else max((0, *book.gaps))
        return min(usable, book.free.milli_gpus)

    def __str__(self) -> str:
        need = self.need
        prefix = f"{need.tied_by} on {need.node}; " if need.node else ""
        if need.flavors and self.causes:
            least = next(each.name for each in need.flavors if each.resources == need.resources)
            prefix += "no flavor fits; " * (len(need.flavors) > 1) + f"as {least}: "
        return prefix + ("; ".join(each.text for each in self.causes) or ABOUT_TO)


def why_no_node(need: Need, ledger: Ledger) -> str:
    """What stands before any question about nodes, if anything does."""
    if not ledger.connected:
        return ledger.trouble
    return need.waits or ("" if ledger.capacity or need.node else NO_NODES)


def why_waiting(need: Need, ledger: Ledger) -> str:
    return why_no_node(need, ledger) or str(Survey(need, ledger))


def why_never(need: Need, ledger: Ledger) -> str | None:
    """Why no node could hold it even if empty. Until there are nodes, nothing is hopeless."""
    need = need if need.region is None else replace(need, region=None)  # That may yet change.
    accounts = [ledger.account(need.node)] if need.node else None
    if not ledger.complete or any(
        not never(sized, each) for sized in need.sizes() for each in accounts or ledger.possible()
    ):
        return None
    return _why_none_of(need, accounts or list(ledger.possible()))


def _why_none_of(need: Need, accounts: list[Account]) -> str | None:
    """Of nodes and types of which none could ever hold it."""
    if not (known := [(account.node, account) for account in accounts if account.node]):
        return None
    able = [(node, account) for node, account in known if need.runtime in node.runtimes]
    if not able and need.runtime == HOST:
        return "no node runs the image 'host': start an executor with --allow-host"
    if not able:
        return "no node has a Docker engine; only the image 'host' runs without one"
    allowed = [node for node, account in able if not broken_constraint(need.constraints, account)]
    if not allowed and need.node:
        rule = broken_constraint(need.constraints, able[0][1])
        return f"{need.tied_by} on {need.node}, which fails the constraint {rule}"
    if not allowed:
        return _no_match([rule for rule in need.constraints if not rule.soft], [n for n, _ in able])
    obstacles = {never(need, account) for _, account in able}
    if Obstacle.NO_CARD in obstacles and obstacles <= {Obstacle.NO_CARD, Obstacle.CONSTRAINT}:
        where = f"{need.node} no longer offers" if need.node else "no single node offers"
        suited = " and meets the constraints" if Obstacle.CONSTRAINT in obstacles else ""
        return f"{where} {_show_cards(need)}{suited}"
    passed = {
        never(need, account) for node, account in able if node.capacity.covers(need.resources)
    }
    if Obstacle.ENGINE_LACKS_GPUS in passed:
        return "the nodes that have the GPUs run Podman, through which Stower gives none"
    if Obstacle.SPOT in passed:
        return (
            "only spot machines would do: those take --preemptible or --reschedule, and no volume"
        )
    if Obstacle.HAS_GPUS in passed:
        return "only a type with GPUs would do, and none is bought for a container that needs none"
    if large := [node for node in allowed if node.capacity.covers(need.resources)]:
        most = max(node.disk for node in large)
        return (
            f"no node can ever fit its new volumes of {show_bytes(disk_asked(need))}: "
            f"the largest disk that would do has {show_bytes(most)}"
        )
    # The largest in what is lacking: the node on which the request's worst share is least.
    largest = min(allowed, key=lambda node: _overshoot(need, node.capacity.amounts()))
    which = "its node" if need.node else "the largest node"
    which += " that meets its constraints" * (len(allowed) < len(able))
    return (
        f"no node can ever fit {need.resources}: {which}, {largest.name}, has {largest.capacity}. "
        "Ask for less, or add a larger node."
    )


def _show_cards(need: Need) -> str:
    return f"the GPU{'s' if len(need.gpu_ids) > 1 else ''} {some(list(need.gpu_ids))}"


def _no_match(rules: list[Rule], nodes: list[Node]) -> str:
    rule = next((rule for rule in rules if not any(map(rule.admits, nodes))), None)
    if rule is None:
        return f"no node meets all of the constraints {', '.join(map(str, rules))}"
    if values := {value for node in nodes for value in rule.values_on(node) if value}:
        nearest = [] if rule.negated else get_close_matches(rule.pattern.lower(), values, n=1)
        hint = f"nodes have {some(sorted(values), MOST_NAMED)}"
        hint += f"; did you mean {rule.key}=={nearest[0]}?" if nearest else ""
    else:
        keys = {"node", "site", *(key for node in nodes for key in node.labels)}
        nearest = get_close_matches(rule.key, keys, n=1)
        hint = f"did you mean the key {nearest[0]}?" if nearest else f"none has a label {rule.key}"
    return f"no node meets the constraint {rule}; {hint}"


def why_never_together(needs: list[Need], ledger: Ledger) -> str | None:
    """Why even an empty cluster could not hold a gang. One that passes may still not fit."""
    if not ledger.complete or not (ledger.capacity or ledger.for_sale):
        return None
    fixed = [each for each in ledger.accounts.values() if not (each.is_bought and ledger.for_sale)]
    for need, count in Counter(needs).items():
        regions: Counter[tuple[Need, str]] = Counter()
        for sized, account in itertools.product(need.sizes(), fixed):
            region = account.region if need.split is Split.ONE_REGION else ""
            regions[sized, region] += places(sized, account, empty=True)
        bought = (
            most * places(sized, each, empty=True)
            for sized in need.sizes()
            for each, most in ledger.for_sale.items()
        )
        if (most := max(regions.values(), default=0) + max(bought, default=0)) < count:
            disk = f" and {show_bytes(disk_asked(need))} of disk" * bool(disk_asked(need))
            where = "one region" if need.split is Split.ONE_REGION else "the nodes"
            return (
                f"the gang can never fit: it has {count} members of {need.resources}{disk}, "
                f"and {where} could hold {most}"
            )
    total = sum((need.resources for need in needs), NOTHING)
    if not (ledger.for_sale or ledger.capacity.covers(total)):
        return f"the gang can never fit: it needs {total}, and all nodes have {ledger.capacity}"
    return None


def _overshoot(need: Need, capacity: tuple[int, int, int]) -> list[float]:
    pairs = zip(need.resources.amounts(), capacity, strict=True)
    return sorted((asked / max(have, 1) for asked, have in pairs), reverse=True)
