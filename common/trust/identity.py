"""What a certificate says of its holder."""

from enum import Enum
from typing import NamedTuple

MASTER_NAME = "master.stower.internal"  # In the master's certificate alone. Its clients demand it.
ANY_NODE = "*"  # As a token's name.
REVOCABLE = ("user", "node", "framework", "token")


class Role(Enum):
    MASTER = "master"
    FRAMEWORK = "framework"
    NODE = "node"
    TOKEN = "token"  # Good only for asking for a node's certificate.
    USER = "user"
    OPERATOR = "operator"


class Identity(NamedTuple):
    role: Role
    name: str
    since: float  # When it was granted. Renewing keeps this, so a revocation catches every copy.
    issued: float
    expires: float
    renewable: bool = True
    serves: bool = False  # It is the cluster's own master or framework.

    def __str__(self) -> str:
        return "the token" if self.role is Role.TOKEN else f"{self.role.value} {self.name}"

    @property
    def revocable_as(self) -> tuple[str, str]:
        """Tokens are revoked all together, and a person whatever their role."""
        if self.role is Role.TOKEN:
            return ("token", ANY_NODE)
        return ("user" if self.role is Role.OPERATOR else self.role.value, self.name)

    @property
    def renewal_due(self) -> float:
        """Early, so that one who is away for most of its life still comes back with a good one."""
        return self.issued + (self.expires - self.issued) / 3 if self.renewable else self.expires

    def why_invalid(self, now: float, revoked: bool) -> str:
        """Why it is no longer good. TLS checks the time only when a connection is made."""
        if revoked:
            return f"{self} has been revoked"
        return f"the certificate of {self} has expired" if now >= self.expires else ""
