"""Each user has their own names. To anyone else, ann's `train` is `ann/train`."""

from typing import NamedTuple

from stower.common.text.units import some
from stower.framework.core.model.events import Code, Refusal


class Viewer(NamedTuple):
    """The user for whom a name is looked up or shown."""

    name: str
    is_operator: bool = False

    def sees(self, owner: str) -> bool:
        return self.is_operator or owner == self.name

    def shown(self, owner: str, name: str) -> str:
        """Return the name of a user's thing as this viewer writes it."""
        return name if owner in (self.name, "") else f"{owner}/{name}"


ANY_OPERATOR = Viewer("", is_operator=True)


def only_owner(name: str, owners: list[str]) -> str | None:
    """Return the one user whom an operator can mean by a name that is not the operator's own."""
    if len(owners) > 1:
        choices = some(sorted(f"{owner}/{name}" for owner in owners))
        raise Refusal(
            Code.INVALID, f"{len(owners)} users have the name {name}; write one of {choices}"
        )
    return owners[0] if owners else None
