"""Bounds how many containers are kept, in all and for each user, and so the memory."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from stower.common.config.settings import FrameworkSettings
from stower.common.http.exchange import HttpError
from stower.common.runtime.waiting import Reactor
from stower.framework.core.model.events import Command, CreateContainer, SubmitArray
from stower.framework.core.model.spec import Spec
from stower.framework.core.registry import Registry


class Intake:
    def __init__(self, reactor: Reactor, registry: Registry, settings: FrameworkSettings) -> None:
        self._reactor = reactor
        self._registry = registry
        self._settings = settings
        self._arriving: Counter[str | None] = Counter()  # As the registry's weights.

    def check(self, spec: Spec, count: int, user: str | None) -> dict[str | None, int]:
        """Say that we are busy, or return what these containers would add, by limit."""
        limits: dict[str | None, int] = {None: self._settings.max_containers}
        if user is not None:
            limits[user] = self._settings.max_user_containers
        weight = spec.weight * count
        for who, limit in limits.items():
            if self._registry.weights[who] + self._arriving[who] + weight > limit:
                whose, setting = (f" for {who}", "max_user") if who else ("", "max")
                raise HttpError(
                    503,
                    f"busy: the limit of {limit} containers{whose} is reached; "
                    f"remove some that have ended, or raise {setting}_containers",
                )
        return dict.fromkeys(limits, weight)

    @contextlib.contextmanager
    def arriving(self, command: Command, user: str | None) -> Iterator[None]:
        """Around its submission. What it creates counts until the core has taken its turn."""
        new = command.members if isinstance(command, SubmitArray) else (command,)
        weights = (
            self.check(new[0].spec, len(new), user) if isinstance(new[0], CreateContainer) else {}
        )
        yield
        if weights:
            self._arriving.update(weights)
            self._reactor.callLater(0, self._arriving.subtract, weights)
