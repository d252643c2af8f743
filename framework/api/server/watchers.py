"""The requests that follow a container's or an array's notices."""

from contextlib import ExitStack

from stower.common.runtime.waiting import Pipe
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.events import Notice
from stower.framework.core.model.spec import Spec


class Watchers:
    def __init__(self) -> None:
        self._pipes: dict[str, list[Pipe[Notice]]] = {}

    def watch(self, container: ContainerView, scope: ExitStack) -> Pipe[Notice]:
        """Return the container's notices from now on. They end with its removal."""
        return self._watch(container.id, scope)

    def watch_array(self, spec: Spec, scope: ExitStack) -> Pipe[Notice]:
        """Return the notices of all members of the array that a member's spec names."""
        return self._watch(_array_key(spec), scope)

    def _watch(self, key: str, scope: ExitStack) -> Pipe[Notice]:
        notices: Pipe[Notice] = Pipe()
        pipes = self._pipes.setdefault(key, [])
        pipes.append(notices)

        def stop() -> None:
            pipes.remove(notices)
            if not pipes:
                del self._pipes[key]

        scope.callback(stop)
        return notices

    def tell(self, notice: Notice) -> None:
        if (spec := notice.definition.spec).array:
            for notices in list(self._pipes.get(_array_key(spec), ())):
                notices.put(notice)
        for notices in list(self._pipes.get(notice.definition.id, ())):
            notices.put(notice)
            if notice.action == "destroy":
                notices.end()


def _array_key(spec: Spec) -> str:
    return f"array {spec.user}/{spec.array}"


async def next_notice(notices: Pipe[Notice], *actions: str) -> Notice:
    """Return the next notice that has one of these actions."""
    async for notice in notices:
        if notice.action in actions:
            return notice
    raise ConnectionError("the container is gone")
