"""What must hold of volumes, judged by what the engines have and by what ran with them."""

from stower.common.model.protocol import VOLUME
from stower.framework.core.model.status import Phase
from tests.sim.violation import name_of, require

SHARED_BY_WRITERS = ("many",)  # Every other volume is held to one writer at a time.


def check_start(world, user, run):
    """No empty twin, no second writer, and no replacement without its predecessor's volume."""
    name = name_of(run.container)
    for given, volume in run.volumes.items():
        earlier = [each for each in world.runs[:-1] if volume in each.volumes.values()]
        for other in earlier if volume not in user.released else ():
            if not (other.written_off and _never_heard_of(world, other, volume)):
                kept = any(other is each for each in world.nodes[run.node].engine.volumes[volume])
                require(kept, f"{name} has an empty twin of {volume}", name)
        for other in earlier:
            both = (
                volume not in SHARED_BY_WRITERS
                and _writes(world, run)
                and _writes(world, other)
                and other.node == run.node
            )
            excused = other.written_off or name_of(other.container) in user.meddled
            at_once = both and other.ended is None and not excused
            require(not at_once, f"{name} and {other.container} both write to {volume}", name)
        for other in world.runs_of(name)[:-1]:
            was = other.volumes[given]
            excused = was in user.released or _never_heard_of(world, other, was)
            require(was == volume or excused, f"{name} had {was}, and now has {volume}", name)


def _writes(world, run):
    return bool(world.specs[name_of(run.container)].writes)


def _never_heard_of(world, run, volume):
    """Its node lost its data, or was declared gone, before the framework had stored that it ran."""
    told = (each for each in world.notices if each.action == "start")
    return run.written_off and not any(each.definition.key == run.container for each in told)


def check_books(world, user, healthy):
    core = world.framework.core
    records = [each for each in core.state.catalog.shared.values() if each.kind == VOLUME]
    for name, node in healthy.items():
        here = [each for each in records if each.node == name]
        used = core.state.ledger.nodes[name].disk_used
        require(used == sum(each.terms.size for each in here), f"the disk of {name} is off")
        require(used <= node.node.disk, f"the disk of {name} is overbooked")
        for each in here:
            real = each.name in node.engine.volumes
            state = core.state.catalog.volume_state(each).value
            require(real == (state == "ready"), f"{each.name} is not {state}", each.name)
            require(not each.tentative, f"{each.name} was not refunded", each.name)
    claims = [(each.claim, each.family) for each in records if each.claim]
    require(len(set(claims)) == len(claims), "a slot has two volumes")
    fillers = (
        each for each in core.state.containers if each.wanted and each.name not in user.meddled
    )
    slots = [each.status.slot for each in fillers if each.status.slot]
    require(len(set(slots)) == len(slots), "two containers fill one slot")
    for each in core.state.containers:
        if each.spec.sticky and each.status.phase is Phase.RUNNING:
            claimed = dict(each.status.claimed)
            for wanted in each.spec.sticky:
                record = core.state.catalog.shared.get((VOLUME, claimed.get(wanted.name)))
                has_claim = record and record.claim == each.status.slot
                require(has_claim, f"{each.name} has no claim", each.name)
