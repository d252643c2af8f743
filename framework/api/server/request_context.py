"""One request's way to the cluster. Its look-ups leave out what its caller may not see."""

from stower.common.http.exchange import HttpError, Response
from stower.framework.api.server.app_state import AppState
from stower.framework.api.server.callers import Caller
from stower.framework.api.translate.views import without_keys
from stower.framework.core.container import Container
from stower.framework.core.model.events import Command, Outcome, Refusal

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


class RequestContext:
    # So that what should outlast the request cannot be put here by mistake.
    __slots__ = "abilities caller core app nodes noted reactor settings subjects user".split()

    def __init__(self, app: AppState, caller: Caller) -> None:
        self.app = app
        # The parts of the app that most routes use.
        self.reactor, self.core, self.nodes = app.reactor, app.core, app.nodes
        self.settings, self.abilities = app.settings, app.abilities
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
        answer = await self.app.ask(command, self.user)
        if (status := _STATUSES[answer.outcome]) >= 400:
            raise HttpError(status, without_keys(answer.message))
        return Response(status)
