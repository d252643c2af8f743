"""What each of EC2's error codes means for a pool."""

from enum import Enum
from typing import NamedTuple

from stower.framework.providers import Failure


class Scope(Enum):
    """Which machine types a lack of capacity is about."""

    TYPE = "type"
    QUOTA_GROUP = "quota group"  # The types whose CPUs count against one quota, spot or on demand.
    ALL = "all"


class Meaning(NamedTuple):
    failure: Failure
    zonal: bool = False  # Another subnet may do better.
    scope: Scope = Scope.TYPE


_CODES = {
    # EC2 has none of this type to spare in this zone.
    Meaning(Failure.CAPACITY, zonal=True): """
        InsufficientCapacity InsufficientCapacityOnHost InsufficientHostCapacity
        InsufficientInstanceCapacity InsufficientReservedInstanceCapacity
        InsufficientReservedInstancesCapacity ReservationCapacityExceeded SpotMaxPriceTooLow
        UnfulfillableCapacity
    """,
    # The zone lacks something that every type needs. The lack is temporary, so it sets no quota.
    Meaning(Failure.CAPACITY, zonal=True, scope=Scope.ALL): """
        InsufficientAddressCapacity InsufficientVolumeCapacity
    """,
    # The account has a quota of CPUs for each family, and separate ones for spot and on demand.
    Meaning(Failure.CAPACITY, scope=Scope.QUOTA_GROUP): """
        MaxSpotInstanceCountExceeded VcpuLimitExceeded
    """,
    # The instance of this name has come and gone, so the name must be given up, and not retried.
    Meaning(Failure.CAPACITY): "IdempotentInstanceTerminated",
    Meaning(Failure.QUOTA): """
        InstanceLimitExceeded MaxIOPSLimitExceeded NetworkInterfaceLimitExceeded
        ResourceLimitExceeded VolumeLimitExceeded
    """,
    Meaning(Failure.QUOTA, zonal=True): "InsufficientFreeAddressesInSubnet",
    Meaning(Failure.THROTTLED): """
        EC2ThrottledException RequestLimitExceeded RequestResourceCountExceeded RequestThrottled
        RequestThrottledException Throttling ThrottlingException
    """,
    Meaning(Failure.BAD_TYPE): "InvalidInstanceType VPCResourceNotSpecified",
    Meaning(Failure.REFUSED, zonal=True): """
        InvalidAvailabilityZone InvalidSubnet InvalidSubnetID.NotFound Unsupported
        VolumeTypeNotAvailableInZone
    """,
    # This error has status 400, but the call may still be carried out.
    Meaning(Failure.UNKNOWN): "RetryableError",
}
_MEANINGS = {code: meaning for meaning, codes in _CODES.items() for code in codes.split()}


def meaning_of(status: int, code: str, message: str) -> Meaning:
    """Classify an error. An unlisted code is a refused credential or option, or EC2's failure."""
    code = code.removeprefix("Client.").removeprefix("Server.")
    names_a_type = "instance type" in message.lower()
    if code == "Unsupported" and names_a_type:  # This zone does not have the type.
        return Meaning(Failure.CAPACITY, zonal=True)
    if code in _MEANINGS:
        return _MEANINGS[code]
    if status >= 500:
        return Meaning(Failure.UNKNOWN)
    return Meaning(Failure.BAD_TYPE if names_a_type else Failure.REFUSED)
