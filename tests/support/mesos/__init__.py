"""A strict stand-in for a Mesos 1.11 cluster: its v1 APIs over real HTTP, refusals and all."""

from tests.support.mesos.http import Mesos

__all__ = ["Mesos"]
