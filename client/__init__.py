"""A small blocking client for writing a framework of your own. docs/frameworks.md is its manual."""

from stower.client.framework import Framework, Offer, Task, Update
from stower.common.errors import StowerError
from stower.common.protocol import TaskState
from stower.common.resources import Resources

__all__ = ["Framework", "Offer", "Resources", "StowerError", "Task", "TaskState", "Update"]
