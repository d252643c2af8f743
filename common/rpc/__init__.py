"""gRPC under Twisted."""

from stower.common.rpc.links import Links
from stower.common.rpc.listener import Handler, Listener
from stower.common.rpc.stream import DeniedError, Stream
from stower.common.rpc.uplink import Uplink

__all__ = ["DeniedError", "Handler", "Links", "Listener", "Stream", "Uplink"]
