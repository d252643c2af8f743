"""What a certificate says of its holder."""

from enum import Enum
from typing import NamedTuple

# Only the master's certificate has this name, and the master's clients require it.
MASTER_NAME = "master.stower.internal"
ANY_NODE = "*"  # A token with this name lets a node join under any name.
REVOCABLE = ("user", "node", "framework", "token")


class Role(Enum):
    MASTER = "master"
    FRAMEWORK = "framework"
    NODE = "node"
    TOKEN = "token"  # A token can only be used to ask for a node's certificate.
    USER = "user"
    OPERATOR = "operator"


class Identity(NamedTuple):
    role: Role
    name: str
    # The time of the first grant. Renewal keeps it, so a revocation catches every copy.
    since: float
    issued: float
    expires: float
    renewable: bool = True
    serves: bool = False  # Whether this is the cluster's own master or framework.
    issuer: str = ""  # The name of the authority's key that signed the certificate.

    def __str__(self) -> str:
        return "the token" if self.role is Role.TOKEN else f"{self.role.value} {self.name}"

    @property
    def revocable_as(self) -> tuple[str, str]:
        """The kind and name that revoke this. All tokens share one, as do a person's two roles."""
        if self.role is Role.TOKEN:
            return ("token", ANY_NODE)
        return ("user" if self.role is Role.OPERATOR else self.role.value, self.name)

    @property
    def renewal_due(self) -> float:
        """Renewal is early, so a holder can be away for most of the certificate's life."""
        return self.issued + (self.expires - self.issued) / 3 if self.renewable else self.expires

    def why_invalid(self, now: float, revoked: bool) -> str:
        """Return why the certificate is invalid now, or "". TLS checks only when it connects."""
        if revoked:
            return f"{self} has been revoked"
        return f"the certificate of {self} has expired" if now >= self.expires else ""

    @property
    def why_replaced(self) -> str:
        """The words for a certificate whose key of the authority no longer counts."""
        remedy = "ask an operator for a new one"
        if self.role in (Role.NODE, Role.TOKEN):
            remedy = "join with a new token from `stower token`"
        return f"the key that signed the certificate of {self} has been replaced; {remedy}"
