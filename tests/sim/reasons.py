"""Checks every clause of a stated reason against what the engines really run."""

import re
from collections import Counter

from msgspec.structs import replace

from stower.common.model.resources import NOTHING
from tests.sim.violation import name_of, require


class Truth:
    """It knows the simulated user's few kinds of rule, and none of the framework's books."""

    def __init__(self, world, container):
        self._world, self._container, self._spec = world, container, container.spec
        self._everyone = world.by_name

    def claims(self, node):
        return [box.run.claim for box in node.engine.running()]

    def free(self, node):
        return node.node.capacity.beyond(sum((c.resources for c in self.claims(node)), NOTHING))

    def gaps(self, node):
        taken = Counter()
        for claim in self.claims(node):
            taken.update(
                {d: claim.resources.milli_gpus // len(claim.devices) for d in claim.devices}
            )
        return [1000 - taken[device] for device in range(node.node.capacity.milli_gpus // 1000)]

    def usable_gpus(self, node):
        gaps = self.gaps(node)
        return (
            1000 * gaps.count(1000) if self._spec.resources.milli_gpus >= 1000 else max([0, *gaps])
        )

    def size_on(self, node):
        if not self._spec.all_gpus or self._container.status.has_files:
            return self._spec.resources
        return replace(self._spec.resources, milli_gpus=node.node.capacity.milli_gpus or 1000)

    def has_room(self, node):
        size = self.size_on(node)
        return self.free(node).covers(size) and self.usable_gpus(node) >= size.milli_gpus

    def breaks_constraint(self, node):
        rules = [rule for rule in self._spec.constraints if not rule.soft]
        return any((node.node.labels.get(r.key) == r.pattern) == r.negated for r in rules)

    def breaks_affinity(self, node):
        ours = (self._everyone.get(name_of(box.name)) for box in node.engine.running())
        there = [each.spec.labels for each in ours if each]
        return any(
            labels.get(r.key) == r.pattern for r in self._spec.affinities for labels in there
        )

    def port_is_taken(self, node):
        return any(port in claim.ports for claim in self.claims(node) for port in self._spec.ports)

    def lacks_own_gpu(self, node):
        status, part = self._container.status, min(self._spec.resources.milli_gpus, 1000)
        return status.has_files and any(
            self.gaps(node)[device] < part for device in status.binding.devices
        )

    def named_gpu_is_taken(self, node):
        gaps = dict(zip(node.node.gpu_ids, self.gaps(node), strict=False))
        return any(gaps.get(each, 1000) < 1000 for each in self._spec.gpu_ids)

    def cannot_get_image(self, node):
        def has_it(each):
            return self._spec.image_fingerprint in {
                h.fingerprint for h in each.engine.images.values()
            }

        reachable = (
            n for n in self._world.nodes.values() if n.name not in self._world.network.isolated
        )
        return not has_it(node) and not any(map(has_it, reachable))

    def user_has(self):
        found = (
            (self._everyone.get(name_of(r.container)), r)
            for r in self._world.runs
            if r.ended is None
        )
        # One that was given up on may still run, as an outside container.
        running = (c for c, run in found if c and (c.status.task or not run.written_off))
        mine = (each for each in set(running) if each.spec.user == self._spec.user)
        return sum((each.spec.resources for each in mine), NOTHING)

    def check(self, reason):
        name = self._container.name
        if self._spec.gang:
            self._check_gang(reason)
        elif match := re.fullmatch(
            r"over quota: \w+ has (\S+) of (\S+) CPU(?:, and (\S+) is next for it)?", reason
        ):
            has, most = (round(float(each) * 1000) for each in match.groups()[:2])
            asker = self._everyone[match[3]] if match[3] else self._container
            exact = has == self.user_has().milli_cpus or self._world.network.isolated
            over = has + asker.spec.resources.milli_cpus > most or asker.spec.gang
            require(exact and over and asker.status.is_waiting, f"untrue: {reason}", name)
        elif match := re.match(r"its volume (\S+) (is lost|takes one|is on \w+, )", reason):
            self._check_volume(reason, *match.groups())
        else:
            self._check_nodes(reason)

    def _check_volume(self, reason, volume, cause):
        world, named = self._world, re.search(r"\b(n\d)\b|and (\S+) has it", reason)
        if cause == "takes one":
            other = self._everyone[named[2]]
            there = any(
                volume in r.volumes.values() and r.ended is None for r in world.runs_of(other.name)
            )
            true = other.spec.writes and (there or other.status.node in world.network.isolated)
        else:
            lacks = volume not in world.nodes[named[1]].engine.volumes
            true = named[1] in world.network.isolated or (cause == "is lost" and lacks)
        require(true, f"untrue: {reason}", self._container.name)

    def _lacks_disk(self, node):
        records = self._world.framework.core.state.catalog.bound_to(node.name)
        asked = 3 if self._spec.sticky else 4
        return bool(self._spec.sticky or self._spec.uses) and (
            sum(each.terms.size for each in records) + (asked << 30) > node.node.disk
        )

    def _check_gang(self, reason):
        gang = self._spec.gang
        waiting = [
            c for c in self._everyone.values() if c.spec.gang == gang and c.status.is_waiting
        ]
        expected = (
            f"has {len(waiting)} of its" if len(waiting) < gang.size else "has room for|over quota"
        )
        require(re.search(expected, reason), f"untrue: {reason}", self._container.name)
        if (
            "has room for" in reason
            and " held for " not in reason
            and not self._world.network.isolated
        ):
            nodes = [n for n in self._world.nodes.values() if not self._is_drained(n)]
            places = sum(self.free(node).holds(self._spec.resources, gang.size) for node in nodes)
            pinned = any(c.status.has_files or c.spec.all_gpus or c.spec.image_ids for c in waiting)
            require(places < gang.size or pinned, f"the gang fits: {reason}", self._container.name)

    def _is_drained(self, node):
        member = self._world.master.core.cluster.nodes.get(node.name)
        return member is not None and member.draining

    def _check_nodes(self, reason):
        """Each clause must be true of as many nodes as it says, and together they rule out all."""
        name, left = self._container.name, dict(self._world.nodes)
        clauses = reason.replace("needs all GPUs of a node", "needs all GPU").split("; ")
        if match := re.fullmatch(r"its files are on (\w+)", clauses[0]):
            left, clauses = {match[1]: left[match[1]]}, clauses[1:]
            require(
                self._container.definition.key in left[match[1]].engine.boxes
                or match[1] in self._world.network.isolated,
                "no files there",
                name,
            )
        elif match := re.fullmatch(r"its volume (\S+) is on (\w+)", clauses[0]):
            left, clauses = {match[2]: left[match[2]]}, clauses[1:]
            there = match[1] in left[match[2]].engine.volumes
            require(there or match[2] in self._world.network.isolated, "no volume there", name)
        for clause in reversed(clauses):
            match = re.fullmatch(r"(?:needs (\S+) (\w+), )?(?:(\d+) nodes|(n\d+)) (.*)", clause)
            require(match, f"a reason that is not understood: {clause}", name)
            asked, unit, count, one, rest = match.groups()
            true_of = [
                n for n in left if one in (None, n) and self._holds(rest, asked, unit, left[n])
            ]
            require(len(true_of) == int(count or 1), f"untrue of {name}: {clause} ({reason})", name)
            if unit:
                most = max(self._amount(unit, left[each]) for each in true_of)
                require(rest.endswith(f" {most / 1000:g} free"), f"a wrong number: {clause}", name)
            left = {each: node for each, node in left.items() if each not in true_of}
        require(not left, f"{name} waits, and nothing is said of {list(left)}: {reason}", name)

    def _amount(self, unit, node):
        return self.free(node).milli_cpus if unit == "CPU" else self.usable_gpus(node)

    def _holds(self, text, asked, unit, node):
        size = self.size_on(node)
        if asked == "all":
            return self._spec.all_gpus and size.milli_gpus > self._amount(unit, node)
        if unit:
            wanted = size.milli_cpus if unit == "CPU" else size.milli_gpus
            return float(asked) * 1000 == wanted > self._amount(unit, node)
        if match := re.fullmatch(r"(?:is|are) held for (.*)", text):
            return self.has_room(node) and all(map(self._may_hold, match[1].split(", ")))
        facts = {
            "unreachable": node.name in self._world.network.isolated,
            "drained": self._is_drained(node),
            "too small": not node.node.capacity.covers(size),
            "the constraint": self.breaks_constraint(node),
            "the affinity": self.breaks_affinity(node),
            "of disk free": self._lacks_disk(node),
            "those that share": self.has_room(node) and self._has_company(),
            "port 80": self.port_is_taken(node),
            "that it was created with": self.lacks_own_gpu(node),
            "that it asks for": self.named_gpu_is_taken(node),
            " the GPU GPU-": not set(self._spec.gpu_ids) <= set(node.node.gpu_ids),
            " the image built": self.cannot_get_image(node),
        }
        return any(fact and words in text for words, fact in facts.items())

    def _has_company(self):
        others = (each for each in self._everyone.values() if each is not self._container)
        return any(set(each.uses) & set(self._container.uses) for each in others)

    def _may_hold(self, holder):
        if holder.startswith("gang "):
            members = [
                c
                for c in self._everyone.values()
                if c.spec.gang and f"gang {c.spec.gang.name}" == holder
            ]
        else:
            members = [self._everyone[holder.rpartition("/")[2]]]
        return any(
            each.status.is_waiting and each.spec.priority >= self._spec.priority for each in members
        )
