"""Containers that belong together: gangs, Compose projects, and groups that are split by site."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from stower.framework.core.model.spec import Spec
from stower.framework.core.model.status import Phase, Status
from stower.framework.core.state.collections import add_count, add_member, remove_member
from stower.framework.core.state.container import Container
from stower.framework.core.state.equivalence_class import class_key
from stower.framework.core.state.plans import Assignment

GroupKey = tuple[str, str]  # A user, and the name of a gang, a project or a group.


@dataclass(slots=True)
class SplitGroup:
    members: dict[Container, str | None] = field(default_factory=dict)  # Each has its site.
    placed: Counter[str] = field(default_factory=Counter)  # The members in each site.
    ran_in: str | None = None  # The group stays in this site's region, even between two waves.


class Groups:
    def __init__(self) -> None:
        self.gangs: dict[GroupKey, dict[Container, None]] = {}
        self.blocked_gangs: dict[Hashable, dict[Container, None]] = {}  # The key is `class_key`.
        self.projects: dict[GroupKey, dict[Container, None]] = {}  # This has only active members.
        self.followers: dict[str, dict[Container, None]] = {}  # Who starts after the id's owner.
        self.splits: dict[GroupKey, SplitGroup] = {}
        self._split_of: dict[Container, GroupKey] = {}

    def gang_of(self, spec: Spec) -> dict[Container, None]:
        return self.gangs.get((spec.user, spec.gang.name), {}) if spec.gang else {}

    def update(self, container: Container, before: Status, plan: Assignment | None) -> None:
        spec, status = container.spec, container.status
        if spec.gang:
            _keep(self.gangs, (spec.user, spec.gang.name), container, not status.hidden)
            _keep(
                self.blocked_gangs, class_key(container), container, status.phase is Phase.BLOCKED
            )
        if spec.labels and (project := container.project):
            _keep(self.projects, project, container, status.is_active and not status.hidden)
            for predecessor in before.after:
                remove_member(self.followers, predecessor, container)
            for predecessor in status.after:
                add_member(self.followers, predecessor, container)
        if spec.split is not None:
            self._update_split(container, plan)

    def _update_split(self, container: Container, plan: Assignment | None) -> None:
        spec, status = container.spec, container.status
        key = self._split_of.setdefault(container, (spec.user, container.group))
        if key not in self.splits:
            self.splits[key] = SplitGroup()
        group = self.splits[key]
        if (old_site := group.members.pop(container, None)) is not None:
            add_count(group.placed, old_site, -1)
        if status.hidden:
            del self._split_of[container]
            if not group.members:
                del self.splits[key]
            return
        site = None
        if status.claim.resources:
            site = status.choice.site
        elif plan is not None:
            site = plan.choice.site
        group.members[container] = site
        if site is not None:
            add_count(group.placed, site, 1)
        if status.started_at and status.node and not spec.gang:
            group.ran_in = status.choice.site


def _keep(
    groups: dict[Any, dict[Container, None]], key: object, container: Container, is_member: bool
) -> None:
    if is_member:
        add_member(groups, key, container)
    else:
        remove_member(groups, key, container)
