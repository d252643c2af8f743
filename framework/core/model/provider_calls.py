"""What the pool asks of its provider, one call at a time, and what comes back."""

from enum import Enum

import msgspec

from stower.common.model.values import Message, Value


class Check(Value, frozen=True):
    pass


class Create(Value, frozen=True):
    name: str
    type: str
    zone: str
    again: bool  # An earlier call for it may have worked.


class List(Value, frozen=True):
    pass


class Destroy(Value, frozen=True):
    id: str


class Checked(Message, frozen=True):
    runtimes: tuple[str, ...]
    zones: tuple[str, ...] = ()
    bad_types: dict[str, str] = msgspec.field(default_factory=dict)  # Each says what is wrong.


class Created(Message, frozen=True):
    id: str


class Instance(Value, frozen=True):
    """A machine as its provider lists it."""

    id: str
    name: str
    type: str
    doomed: bool = False  # The provider has given notice that it will take it back.


class Listed(Message, frozen=True):
    instances: tuple[Instance, ...]


class Destroyed(Message, frozen=True):
    pass


class Failure(Enum):
    QUOTA = "quota"  # The account may have no more machines, of any type.
    CAPACITY = "capacity"  # None of this type is to be had now.
    THROTTLED = "throttled"
    BAD_TYPE = "bad type"
    REFUSED = "refused"  # A credential or an option was refused, and nothing was done.
    UNKNOWN = "unknown"  # The call may have had its effect.


class CallFailed(Message, frozen=True):
    failure: Failure
    message: str
    zonal: bool = False  # Another zone may do better.
    also: tuple[str, ...] = ()  # These other types are out as well.


ProviderCall = Check | Create | List | Destroy
ProviderAnswer = Checked | Created | Listed | Destroyed | CallFailed
