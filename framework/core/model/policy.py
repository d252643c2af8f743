"""What the operator has chosen about placement. A recording holds it too."""

import dataclasses
import math

import msgspec

from stower.common.config.parsers import USER_IN_PATH
from stower.common.config.settings import FrameworkSettings, PoolSettings, SiteSettings
from stower.common.model.protocol import Node
from stower.common.model.resources import Resources
from stower.common.model.values import Value, replace
from stower.common.text.units import show_bytes, show_milli
from stower.framework.core.model.spec import Spec

EVERYONE = "*"  # In the tables below, this stands for each user who has no entry.
UNLIMITED = 1 << 62


class Policy(Value, frozen=True):
    strategy: str = "pack"
    holds: int = 8
    backfill: bool = True
    supervisor_fraction: float = 0.5
    max_stop_timeout: float = 300.0
    share_half_life: float = 7 * 86400.0
    user_weights: dict[str, float] = msgspec.field(default_factory=dict)
    cpu_quotas: dict[str, int] = msgspec.field(default_factory=dict)
    memory_quotas: dict[str, int] = msgspec.field(default_factory=dict)
    gpu_quotas: dict[str, int] = msgspec.field(default_factory=dict)
    sites: dict[str, SiteSettings] = msgspec.field(default_factory=dict)
    pool: PoolSettings | None = None
    # A plan waits so long for its offer. Our master takes milliseconds, unless another framework
    # sits on the room.
    offer_seconds: float = 1.0
    log_tail_size: int = 16 << 10
    shared_paths: tuple[str, ...] = ()  # These declared paths are the same for every user.

    @classmethod
    def of(cls, settings: FrameworkSettings, pool: PoolSettings | None = None) -> "Policy":
        """The provider's options are left out, since they may hold secrets."""
        given = {
            name: getattr(settings, name)
            for name in cls.__struct_fields__
            if hasattr(settings, name)
        }
        pool = dataclasses.replace(pool, provider_options={}) if pool and pool.types else None
        shared_paths = tuple(path for path in settings.mounts if USER_IN_PATH not in path)
        return cls(**given, pool=pool, shared_paths=shared_paths)

    def updated(self, new: "Policy") -> "Policy":
        """Return `new`, with what nodes, machines and the driver have been set up by kept."""
        return replace(new, sites=self.sites, pool=self.pool, offer_seconds=self.offer_seconds)

    def region(self, site: str) -> str:
        """A site that is in no region is a region by itself."""
        return (self.sites[site].region if site in self.sites else "") or site

    def with_site(self, node: Node) -> Node:
        """Return the node with its site's labels, region and zone among its own labels."""
        if (site := self.sites.get(node.site)) is None:
            return node
        where = {key: name for key, name in (("region", site.region), ("zone", site.zone)) if name}
        return replace(node, labels=site.labels | node.labels | where)

    def forced_grace(self, spec: Spec) -> float:
        """Return the seconds before SIGKILL when Stower, and not the user, stops a container."""
        grace = spec.grace()
        return self.max_stop_timeout if grace is None else min(grace, self.max_stop_timeout)

    def longest_run(self, spec: Spec) -> float:
        """Return for how long a container can keep its room."""
        return math.inf if spec.time_limit is None else spec.time_limit + self.forced_grace(spec)

    @property
    def has_quotas(self) -> bool:
        return bool(self.cpu_quotas or self.memory_quotas or self.gpu_quotas)

    def weight(self, user: str) -> float:
        return self.user_weights.get(user, self.user_weights.get(EVERYONE, 1.0))

    def quota(self, user: str) -> Resources | None:
        if not self.has_quotas:
            return None
        tables = (self.cpu_quotas, self.memory_quotas, self.gpu_quotas)
        return Resources(*(each.get(user, each.get(EVERYONE, UNLIMITED)) for each in tables))


def show_quota(quota: Resources | None) -> str:
    cpus, memory, gpus = quota.amounts() if quota is not None else (UNLIMITED,) * 3
    parts = {
        f"{show_milli(cpus)} CPU": cpus,
        show_bytes(memory): memory,
        f"{show_milli(gpus)} GPU": gpus,
    }
    return ", ".join(text for text, amount in parts.items() if amount < UNLIMITED) or "unlimited"
