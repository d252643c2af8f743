"""A node's certificate: obtained once with a token, and renewed from then on."""

import contextlib
import logging
from pathlib import Path

import msgspec

from stower.common.config.addresses import MASTER_PORT, Endpoint, endpoints
from stower.common.config.paths import write_private
from stower.common.docker.times import show_time
from stower.common.errors import StowerError
from stower.common.model.values import Value
from stower.common.rpc import channels
from stower.common.rpc.stream import DeniedError
from stower.common.rpc.uplink import Uplink
from stower.common.runtime.waiting import Reactor, Signal, first_of, sleep, within
from stower.common.trust import certificates
from stower.common.trust.bundle import Bundle, fingerprint_of, read_pem
from stower.common.trust.identity import Role
from stower.proto.stower_pb2 import Certificate, CertifyRequest

log = logging.getLogger(__name__)

FORMAT = 1
FILE = "cluster.json"
_ANSWER_SECONDS = 10
_WRONG_CLUSTER = (
    "it is not a master of this cluster, or one of the two clocks is wrong, "
    "or the authority's key has been replaced and a new token is needed"
)
# Renewing at least this often also picks up a change of masters or of the lease.
_LONGEST_PAUSE = 3600


class _JoinRecord(Value, frozen=True, omit_defaults=False):
    """What the node knows of its cluster. It is stored in FILE, beside the node's certificate."""

    format: int = FORMAT
    given: tuple[str, ...] = ()  # The addresses that were last given to --join.
    masters: tuple[str, ...] = ()  # The addresses that the master last reported.
    patience: float = channels.PATIENCE_SECONDS


class Membership:
    def __init__(self, reactor: Reactor, folder: Path, name: str, join: list[Endpoint]) -> None:
        self._reactor = reactor
        self._folder = folder
        self._name = name
        self._record = _read(folder / FILE)
        self._given = tuple(map(str, join)) or self._record.given
        self._bundle = Bundle.read(folder) if (folder / "cert.pem").exists() else None
        self._outdated = Signal()
        self._announced = ""  # The fingerprint of an authority that has yet to be fetched.
        self.uplink = Uplink(self._masters(), self._current, self._record.patience)

    async def establish(self, token: Bundle | None) -> None:
        """Return at once if the node has joined before and no token is given."""
        if token is None:
            self._check_expiry(self._current())
            return
        if self._bundle is not None:
            clusters = {certificates.cluster_of(each.authority) for each in (self._bundle, token)}
            if len(clusters) > 1:
                raise StowerError(f"{self._folder} belongs to another cluster than the token does")
            if await self._is_still_good(self._bundle, token):
                return
        await self._join(token)

    def authority_changed(self, fingerprint: str) -> None:
        if fingerprint != fingerprint_of(self._current().authority):
            self._announced = fingerprint
            self._outdated.wake()

    async def keep_renewed(self) -> None:
        while True:
            self._announced = ""
            await self._certify(self._current(), self._current().key)
            if self._announced not in ("", fingerprint_of(self._current().authority)):
                continue  # The authority has changed again while the answer was on its way.
            due = certificates.identity_in(self._current().certificate).renewal_due
            seconds = min(max(due - self._reactor.seconds(), 0.5), _LONGEST_PAUSE)
            await first_of(sleep(self._reactor, seconds), self._outdated.wait())

    async def _is_still_good(self, bundle: Bundle, token: Bundle) -> bool:
        if not any(certificates.is_issued_by(bundle.certificate, ca) for ca in token.authorities):
            log.info("joining again, since the authority's key has been replaced")
            return False
        try:
            await self._certify(bundle, bundle.key)
        except StowerError as error:
            log.info("joining again, since %s", error)
            return False
        log.info("the token is not needed: this node has joined before")
        return True

    async def _join(self, token: Bundle) -> None:
        # The key is stored first, so that a retry asks for the name with the same key.
        if not (path := self._folder / "key.pem").exists():
            write_private(path, certificates.new_key())
        await self._certify(token, read_pem(path))
        log.info("joined the cluster as %s", self._name)

    async def _certify(self, bundle: Bundle, key: bytes) -> None:
        """Try each master in turn until one answers."""
        request = CertifyRequest(node=self._name, public_key=certificates.public_key_of(key))
        causes: dict[Endpoint, str] = {}
        while True:
            for master in self._masters():
                self._check_expiry(bundle)
                try:
                    answer = await within(
                        self._reactor,
                        _ANSWER_SECONDS,
                        _request_certificate(master, bundle, request),
                    )
                except DeniedError as error:
                    raise StowerError(f"the master refused: {error}") from None
                except (ConnectionError, TimeoutError) as error:
                    causes[master] = self._log_failure(master, str(error), causes.get(master))
                else:
                    self._store(
                        Bundle(answer.authority or bundle.authority, key, answer.pem), answer
                    )
                    return
            if self._bundle is None and set(causes.values()) == {_WRONG_CLUSTER}:
                raise StowerError(f"cannot join {self.uplink}: {_WRONG_CLUSTER}")
            await sleep(self._reactor, 1)

    def _log_failure(self, master: Endpoint, details: str, before: str | None) -> str:
        is_wrong_cluster = (
            "CERTIFICATE_VERIFY_FAILED" in details or "Hostname Verification" in details
        )
        cause = _WRONG_CLUSTER if is_wrong_cluster else details.rpartition(": ")[2]
        if cause != before and (is_wrong_cluster or self._bundle is None):
            log.warning("no master answers at %s: %s", master, cause)
        return cause

    def _store(self, bundle: Bundle, answer: Certificate) -> None:
        self._bundle = bundle
        self._record = _JoinRecord(
            FORMAT, self._given, tuple(answer.masters), answer.patience_seconds
        )
        self.uplink.masters = list(self._masters())
        self.uplink.silence_timeout = answer.patience_seconds
        try:
            write_private(self._folder / FILE, msgspec.json.encode(self._record))
            bundle.write(self._folder)
        except StowerError as error:
            # A full disk is no reason to stop. The next renewal writes the files again.
            log.error("%s", error)

    def _current(self) -> Bundle:
        if self._bundle is None:
            raise StowerError("this node has not joined yet: give --token, from `stower token`")
        return self._bundle

    def _masters(self) -> list[Endpoint]:
        return endpoints(",".join([*self._given, *self._record.masters]), MASTER_PORT)

    def _check_expiry(self, bundle: Bundle) -> None:
        identity = certificates.identity_in(bundle.certificate)
        if identity.expires <= self._reactor.seconds():
            what = "token" if identity.role is Role.TOKEN else "node's certificate"
            raise StowerError(
                f"the {what} expired at {show_time(identity.expires)[:19]}Z; "
                "join with a new one from `stower token`"
            )


async def _request_certificate(
    master: Endpoint, bundle: Bundle, request: CertifyRequest
) -> Certificate:
    uplink = Uplink([master], lambda: bundle)
    try:
        with contextlib.ExitStack() as scope:
            stream = uplink.call("Certify", scope)
            await stream.write(request.SerializeToString())
            if (data := await stream.read()) is None:
                raise ConnectionError("it gave no answer")
            return Certificate.FromString(data)
    finally:
        await uplink.close()


def _read(path: Path) -> _JoinRecord:
    try:
        record = msgspec.json.decode(path.read_bytes(), type=_JoinRecord)
    except FileNotFoundError:
        return _JoinRecord()
    except (OSError, ValueError) as error:
        raise StowerError(f"cannot use {path}: {error}") from None
    if record.format != FORMAT:
        raise StowerError(f"{path} has format {record.format} and this Stower reads {FORMAT}")
    return record
