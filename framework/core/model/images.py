"""What is stored about the names of images."""

from stower.common.model.values import Value
from stower.framework.core.model.policy import EVERYONE


class Tag(Value, frozen=True):
    """What is known of an image's name beyond what nodes report. It is stored in "tags".

    The key is the name on engines. An image's id has a record too, which names its maker.
    """

    outdated: tuple[str, ...] = ()  # The name was taken from these images, but nodes still use it.
    owner: str = ""  # The user who gave or pulled the name. A name with no owner is everyone's.
    ids: tuple[str, ...] = ()  # The images to which that user gave the name.
    pulled: bool = False
    made: bool = False  # It was built, committed, imported, loaded or tagged through Stower.
    digest: str = ""  # The registry's digest, from the last pull or push through Stower.
    users: tuple[str, ...] = ()  # These may use the name besides its owner. EVERYONE is all.
    pending: bool = False  # A pull with credentials is bringing the name, so nobody has it yet.

    def admits(self, user: str) -> bool:
        if self.pending:
            return False
        return self.owner in ("", user) or user in self.users or EVERYONE in self.users

    @property
    def is_public(self) -> bool:
        return self.admits(EVERYONE)
