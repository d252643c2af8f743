"""Keeps a secured framework in step with the authority and the roster in its folder."""

import logging
from collections.abc import Callable, Iterable

from stower.common.api.client import AUTHORITY_HEADER
from stower.common.config.paths import file_version
from stower.common.errors import StowerError
from stower.common.model.protocol import Revoke
from stower.common.runtime.waiting import Reactor, sleep
from stower.common.service.home import FOLLOW_SECONDS, Home
from stower.common.trust import roster
from stower.common.trust.bundle import fingerprint_of
from stower.common.trust.identity import Role
from stower.framework.core.model.events import RevocationFound

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 0.1  # The answer to a revocation goes out before any connection is cut.


class TrustKeeper:
    def __init__(
        self,
        reactor: Reactor,
        home: Home,
        revocations: Iterable[Revoke],
        submit: Callable[[RevocationFound], object],
    ) -> None:
        """`revocations` is a live view of the core's."""
        self._reactor = reactor
        self._home = home
        self._revocations = revocations
        self._submit = submit
        self._roster_version: object = ()
        self._is_due = False
        # These are added to every response. From them `stower` learns that it has to renew.
        self.headers: dict[str, str] = {}
        self.cut_refused: Callable[[], object] = lambda: None

    async def follow(self) -> None:
        known = None
        while True:
            if self._home.reload_authority() is not known:
                known = self._home.authority
                if known.ring.version:
                    self.headers[AUTHORITY_HEADER] = fingerprint_of(known.trusted_by(Role.USER))
                self.cut_refused()
            if file_version(self._home.folder / roster.FILE) != self._roster_version:
                self._merge_roster()
            await sleep(self._reactor, FOLLOW_SECONDS)

    def revoked(self) -> None:
        """The core has stored a revocation."""
        if self._home.secured and not self._is_due:
            self._is_due = True
            self._reactor.callLater(0, self._merge_roster)
            self._reactor.callLater(_ANSWER_SECONDS, self.cut_refused)

    def _merge_roster(self) -> None:
        folder, known = self._home.folder, set(self._revocations)
        self._is_due = False
        self._roster_version = file_version(folder / roster.FILE)
        try:
            merged = roster.add(folder, roster.Roster.of_revocations(known))
        except StowerError as error:  # The store has them, so a full disk is no reason to stop.
            log.error("%s", error)
            merged = roster.read(folder)
        for revoke in merged.revocations:
            if revoke not in known:
                self._submit(RevocationFound(revoke))
