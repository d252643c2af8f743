"""Follows the authority's rotations, and tells those who hold certificates when to renew them."""

from collections.abc import Callable

from stower.common.model.protocol import AuthorityChanged
from stower.common.runtime.step import Send
from stower.common.runtime.waiting import Reactor, sleep
from stower.common.service.home import FOLLOW_SECONDS, Home
from stower.common.trust.bundle import fingerprint_of


class RotationNotices:
    def __init__(self, reactor: Reactor, home: Home, send: Callable[[Send], object]) -> None:
        self._reactor = reactor
        self._home = home
        self._send = send
        # The links of nodes and of other frameworks on TCP, and whether each has registered.
        self._holders: dict[int, bool] = {}

    def opened(self, link: int) -> None:
        self._holders[link] = False

    def closed(self, link: int) -> None:
        self._holders.pop(link, None)

    def registered(self, link: int) -> None:
        """The peer may have been away during a rotation."""
        if link in self._holders:
            self._holders[link] = True
            if self._home.authority.ring.version:
                self._send(Send(link, self._notice()))

    async def follow(self, on_change: Callable[[], object]) -> None:
        known = self._home.authority
        while True:
            await sleep(self._reactor, FOLLOW_SECONDS)
            if self._home.reload_authority() is known:
                continue
            known = self._home.authority
            notice = self._notice()
            for link, has_registered in self._holders.items():
                if has_registered:
                    self._send(Send(link, notice))
            on_change()

    def _notice(self) -> AuthorityChanged:
        return AuthorityChanged(fingerprint_of(self._home.authority.trusted))
