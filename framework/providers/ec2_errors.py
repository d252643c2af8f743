"""What each of EC2's error codes means for a pool."""

from enum import Enum
from typing import NamedTuple

from stower.framework.providers import Failure


class Scope(Enum):
    """Which machine types a lack of capacity is about."""

    TYPE = "type"
    QUOTA_GROUP = "quota group"  # Those whose CPUs count against one quota, spot or on demand.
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
    # The zone lacks something that every type needs. That passes, so no quota is learned from it.
    Meaning(Failure.CAPACITY, zonal=True, scope=Scope.ALL): """
        InsufficientAddressCapacity InsufficientVolumeCapacity
    """,
    # The account's quotas of CPUs are by family, and apart for spot and on-demand instances.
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
    Meaning(Failure.UNKNOWN): "RetryableError",  # It has status 400, but may yet be carried out.
}
_MEANINGS = {code: meaning for meaning, codes in _CODES.items() for code in codes.split()}


def meaning_of(status: int, code: str, message: str) -> Meaning:
    """Any other code is a refusal of a credential or an option, or a failure of EC2's own."""
    code = code.removeprefix("Client.").removeprefix("Server.")
    names_a_type = "instance type" in message.lower()
    if code == "Unsupported" and names_a_type:  # This zone does not have the type.
        return Meaning(Failure.CAPACITY, zonal=True)
    if code in _MEANINGS:
        return _MEANINGS[code]
    if status >= 500:
        return Meaning(Failure.UNKNOWN)
    return Meaning(Failure.BAD_TYPE if names_a_type else Failure.REFUSED)
