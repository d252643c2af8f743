"""Who may call what on the master, and the issuing of nodes' certificates."""

import hashlib
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from google.protobuf.message import DecodeError
from twisted.internet.defer import Deferred

from stower.common.config.parsers import parse_name
from stower.common.docker.times import show_time
from stower.common.errors import StowerError
from stower.common.model.protocol import Drain, Forget, RegisterFramework, RegisterNode, Revoke
from stower.common.model.values import Message
from stower.common.rpc.stream import DeniedError, Stream
from stower.common.runtime.loop import Loop
from stower.common.runtime.waiting import Reactor, first_of
from stower.common.service.audit import Audit
from stower.common.service.home import Home
from stower.common.trust.identity import ANY_NODE, Identity, Role
from stower.master.core.admission import Admission, Enroll
from stower.master.listener import Handler
from stower.proto.stower_pb2 import Certificate, CertifyRequest

log = logging.getLogger(__name__)

ROLES = {
    "Framework": (Role.FRAMEWORK,),
    "Open": (Role.FRAMEWORK,),
    "Executor": (Role.NODE,),
    "Serve": (Role.NODE,),
    "Certify": (Role.TOKEN, Role.NODE, Role.FRAMEWORK),
}
# A method takes the stream and the caller, who is None on the Unix socket.
Method = Callable[[Stream, Identity | None], Coroutine[Any, Any, None]]


class Authorizer:
    def __init__(
        self, reactor: Reactor, home: Home, admission: Admission, loop: Loop[Any, Any]
    ) -> None:
        self._reactor = reactor
        self._home = home
        self._admission = admission
        self._is_revoked = admission.revocations.covers
        self._loop = loop
        # The calls under way. Failing a call's Deferred ends that call.
        self._calls: dict[Deferred[None], tuple[Identity, bytes]] = {}
        self._is_review_due = False

    def guard(self, name: str, method: Method) -> Handler:
        roles = ROLES[name]

        async def serve(stream: Stream) -> None:
            if stream.certificate is None:
                await method(stream, None)
                return
            try:
                caller = self._home.identify(stream.certificate)
                if reason := caller.why_invalid(self._reactor.seconds(), self._is_revoked(caller)):
                    raise StowerError(reason)
                if not self._is_key_accepted(caller, stream.certificate):
                    # The cluster's own framework is about to make itself a new certificate.
                    refusal = ConnectionError if caller.serves else StowerError
                    raise refusal(caller.why_replaced)
                if caller.role not in roles:
                    raise StowerError(f"{caller} may not call {name}")
                await first_of(
                    self._until_refused(caller, stream.certificate), method(stream, caller)
                )
            except StowerError as error:
                log.warning("refused a call of %s: %s", name, error)
                raise DeniedError(str(error)) from None

        return serve

    def _is_key_accepted(self, caller: Identity, certificate: bytes) -> bool:
        """A thief can sign any certificate, but has not the key with which a node has joined."""
        authority = self._home.authority
        if authority.accepts(caller):
            return True
        if caller.role is not Role.NODE or not authority.is_overlapping(caller):
            return False
        from stower.common.trust.certificates import public_key_of

        enrolled = self._admission.enrolled.get(caller.name)
        return enrolled == _enrollment(caller.name, public_key_of(certificate))

    async def _until_refused(self, caller: Identity, certificate: bytes) -> None:
        cut: Deferred[None] = Deferred()
        self._calls[cut] = (caller, certificate)
        try:
            await cut
        finally:
            del self._calls[cut]

    def end_refused_calls(self) -> None:
        """Review the calls under way in the reactor's next turn, once for many changes."""
        if not self._is_review_due:
            self._is_review_due = True
            self._reactor.callLater(0, self._review_calls)

    def _review_calls(self) -> None:
        self._is_review_due = False
        for cut, (caller, certificate) in list(self._calls.items()):
            if cut.called:
                continue
            if self._is_revoked(caller):
                cut.errback(StowerError(f"{caller} has been revoked"))
            elif not self._is_key_accepted(caller, certificate):
                # The caller has probably renewed since this call began, so it may dial again.
                cut.errback(ConnectionError("the authority's key has been replaced"))

    async def certify(self, stream: Stream, caller: Identity | None) -> None:
        if caller is None or stream.certificate is None or caller.serves:
            raise DeniedError("there is no certificate to renew")
        try:
            request = CertifyRequest.FromString(await stream.read() or b"")
        except DecodeError:
            raise StowerError("not a valid CertifyRequest") from None
        if caller.role is Role.TOKEN:
            pem = await self._join(stream, caller, request)
        elif caller.renewable or self._home.authority.ring.version:
            life = self._home.settings.certificate_life if caller.role is Role.NODE else None
            pem = self._home.authority.renew(stream.certificate, self._reactor.seconds(), life)
            if caller.role is Role.FRAMEWORK:
                self._home.note_holder(self._home.identify(pem))
        else:
            pem = b""
        home = self._home
        answer = Certificate(
            pem=pem,
            masters=map(str, home.masters),
            patience_seconds=home.silence_timeout,
            authority=home.authority.trusted,
        )
        await stream.write(answer.SerializeToString())

    async def _join(self, stream: Stream, token: Identity, request: CertifyRequest) -> bytes:
        noted = {"peer": stream.call.peer(), "token": show_time(token.since)}
        try:
            return await self._enroll(token, parse_name(request.node), request.public_key)
        except StowerError as error:
            noted["refusal"] = str(error)[:300]
            raise
        finally:
            now = self._reactor.seconds()
            Audit(self._home.folder).record(now, request.node[:80], "node", "join", **noted)

    async def _enroll(self, token: Identity, name: str, public_key: bytes) -> bytes:
        now = self._reactor.seconds()
        # The certificate dates from its token, so a revoked node cannot rejoin with the same token.
        node = Identity(
            Role.NODE, name, token.since, now, now + self._home.settings.certificate_life
        )
        if token.name not in (ANY_NODE, name):
            raise StowerError(f"the token is for the node {token.name}, not {name}")
        if self._is_revoked(node):
            raise StowerError(f"{node} has been revoked since this token was made")
        pem = self._home.authority.certify(node, public_key)
        self._loop.submit(asked := _enrollment(name, public_key))
        await self._loop.settled()
        if self._admission.enrolled.get(name) != asked:
            raise StowerError(
                f"the name {name} is another node's; choose one with --name, or replace that node "
                f"with `stower revoke node {name}` and a new token"
            )
        return pem


def _enrollment(name: str, public_key: bytes) -> Enroll:
    return Enroll(name, hashlib.sha256(public_key).hexdigest())


def check_message(caller: Identity, message: Message) -> None:
    if isinstance(message, RegisterNode | RegisterFramework):
        name = message.node.name if isinstance(message, RegisterNode) else message.name
        if name != caller.name:
            raise StowerError(f"{caller} may not register as {name[:80]!r}")
    elif isinstance(message, Drain | Forget | Revoke) and not caller.serves:
        raise StowerError(f"{type(message).__name__} is for operators, not for {caller}")
