"""One request's way to the cluster. Its look-ups leave out what its caller may not see."""

from stower.common.http.exchange import HttpError, Response
from stower.framework.core.container import Container
from stower.framework.core.events import Command, Outcome, Refusal
from stower.framework.docker_api.callers import Caller
from stower.framework.docker_api.hub import Hub
from stower.framework.docker_api.views import without_keys

_STATUSES = {
    Outcome.DONE: 204,
    Outcome.UNCHANGED: 304,
    Outcome.INVALID: 400,
    Outcome.NOT_FOUND: 404,
    Outcome.CONFLICT: 409,
    Outcome.FAILED: 500,
}


def http_error(refusal: Refusal) -> HttpError:
    return HttpError(_STATUSES[refusal.outcome], str(refusal))


class Gateway:
    # So that what should outlast the request cannot be put here by mistake.
    __slots__ = "abilities caller core hub nodes noted reactor settings subjects user".split()

    def __init__(self, hub: Hub, caller: Caller) -> None:
        self.hub = hub
        # The parts of the hub that most routes use.
        self.reactor, self.core, self.nodes = hub.reactor, hub.core, hub.nodes
        self.settings, self.abilities = hub.settings, hub.abilities
        self.caller = caller
        self.user = None if caller.operator else caller.name  # Whose things alone are seen.
        self.subjects: dict[str, None] = {}  # The containers that the request has named.
        self.noted: dict[str, object] = {}  # More for the audit log.

    def sees(self, owner: str) -> bool:
        return self.user is None or self.user == owner

    @property
    def allowed(self) -> frozenset[str]:
        return self.settings.allow | self.settings.user_allow.get(self.caller.name, frozenset())

    def containers(self) -> list[Container]:
        """Oldest first."""
        return list(self.core.registry.of_user(self.user))

    def find(self, reference: str) -> Container:
        try:
            found = self.core.registry.find(reference, self.user)
        except Refusal as refusal:
            first = next(iter(self.core.registry.arrays.get(reference, ())), None)
            if first is not None and self.sees(first.spec.user):
                hint = f"it is an array, so name a member, such as {first.name}"
                raise HttpError(404, f"No such container: {reference}; {hint}") from None
            raise http_error(refusal) from None
        self.subjects[found.definition.key] = None
        return found

    async def ask(self, command: Command) -> Response:
        """Return when the command is stored and answered. A refusal is raised."""
        answer = await self.hub.ask(command, self.user)
        if (status := _STATUSES[answer.outcome]) >= 400:
            raise HttpError(status, without_keys(answer.message))
        return Response(status)
