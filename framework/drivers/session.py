"""Turns the links of the native protocol into the one connection that the core knows of."""

from collections.abc import Callable

from stower.common.model.protocol import Refused, Registered, RegisterFramework
from stower.common.runtime.step import Connected, Disconnected, LinkEvent, Received, Send
from stower.framework.core.model.events import ClusterConnected, ClusterLost, Confirm, DriverCall


class Session:
    def __init__(
        self, name: str, epoch: int, send: Callable[[Send], object], deliver: Callable[..., object]
    ) -> None:
        self._name = name
        self._epoch = epoch
        self._send = send
        self._deliver = deliver
        self._master_epoch = 0
        self._link: int | None = None  # The link is set while the framework is registered.

    def send(self, call: DriverCall) -> None:
        # This driver asks for no confirmation: the core itself acknowledges.
        assert not isinstance(call, Confirm)
        if self._link is not None:
            self._send(Send(self._link, call))

    def on_events(self, *events: LinkEvent) -> None:
        for event in events:
            match event:
                case Received() if type(event.message) not in (Registered, Refused):
                    self._deliver(event.message)
                case Connected(link=link):
                    hello = RegisterFramework(self._name, self._epoch, self._master_epoch, True)
                    self._send(Send(link, hello))
                case Received(link=link, message=Registered(master_epoch=epoch)):
                    self._link = link
                    self._master_epoch = epoch
                    self._deliver(ClusterConnected())
                case Disconnected() if self._link is not None:
                    self._link = None
                    self._deliver(ClusterLost())
