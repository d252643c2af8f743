"""Blocking clients: for arrays (docs/placement.md) and for a framework (docs/frameworks.md)."""

from stower.client.cluster import Array, Cluster, Member
from stower.client.framework import Framework, Offer, Task, Update
from stower.common.errors import StowerError
from stower.common.model.protocol import TaskState
from stower.common.model.resources import Resources

__all__ = [
    "Array",
    "Cluster",
    "Framework",
    "Member",
    "Offer",
    "Resources",
    "StowerError",
    "Task",
    "TaskState",
    "Update",
]
