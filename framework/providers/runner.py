"""Carries out the pool's calls on its provider, off the reactor's thread."""

import hashlib
import logging
from collections.abc import Callable, Sequence

import msgspec

from stower.common.config.addresses import Endpoint
from stower.common.config.settings import PoolSettings
from stower.common.runtime.waiting import Reactor, in_thread, spawn, within
from stower.common.service.audit import Audit
from stower.common.service.home import Home
from stower.common.text.units import show_milli
from stower.common.trust.identity import Role
from stower.framework import providers
from stower.framework.core.model import provider_calls
from stower.framework.core.model.machines import TOKEN_MARGIN_SECONDS, node_of
from stower.framework.core.model.provider_calls import (
    CallFailed,
    Failure,
    ProviderAnswer,
    ProviderCall,
)

log = logging.getLogger(__name__)

CALL_SECONDS = 120.0


class ProviderRunner:
    def __init__(
        self,
        reactor: Reactor,
        home: Home,
        framework: str,
        masters: Sequence[str | Endpoint],
        settings: PoolSettings,
        executor_flags: Sequence[str],
        runtimes: tuple[str, ...],
    ) -> None:
        """Raise StowerError if the provider or one of its options is wrong."""
        self._reactor = reactor
        self._home = home
        self._settings = settings
        self._flags = executor_flags
        # The cluster's tag must outlast the database, and differ from any other cluster's in the
        # account.
        origin = (
            home.authority.ring.first_certificate.encode() if home.secured else bytes(home.folder)
        )
        setup = providers.Setup(
            cluster=f"{framework}-{hashlib.sha256(origin).hexdigest()[:16]}",
            options=settings.provider_options,
            types=settings.types,
            runtimes=runtimes,
            folder=home.folder,
            socket=next((each for each in masters if isinstance(each, str)), ""),
            masters=",".join(map(str, home.masters)),
        )
        self._provider = providers.load(settings.provider, setup)

    def perform(self, call: ProviderCall, deliver: Callable[[ProviderAnswer], object]) -> None:
        async def run() -> None:
            try:
                work = in_thread(self._reactor, self._answer, call)
                deliver(await within(self._reactor, CALL_SECONDS, work))
            except TimeoutError as error:
                deliver(CallFailed(Failure.UNKNOWN, str(error)))

        spawn(run())

    def _answer(self, call: ProviderCall) -> ProviderAnswer:
        try:
            # The conversion checks the answer's types, so that what is stored can be read again.
            answer = self._call(call)
            return msgspec.convert(msgspec.to_builtins(answer), type(answer))
        except providers.ProviderError as error:
            failed = CallFailed(error.failure, str(error)[:300], error.zonal, error.also)
        except Exception as error:  # A provider's bug must not take the scheduler down.
            failed = CallFailed(Failure.UNKNOWN, f"{type(error).__name__}: {error}"[:300])
        log.warning("the pool's provider failed at %s: %s", call, failed.message)
        return failed

    def _call(self, call: ProviderCall) -> ProviderAnswer:
        match call:
            case provider_calls.Check():
                checked = msgspec.convert(self._provider.check(), provider_calls.Checked)
                for name, trouble in checked.bad_types.items():
                    log.warning("the pool cannot use the type %s: %s", name, trouble)
                return checked
            case provider_calls.List():
                return provider_calls.Listed(tuple(self._provider.list()))
            case provider_calls.Create():
                if not (id := self._provider.create(self._order(call))):
                    raise TypeError("create must return the machine's id")
                log.info("the pool has bought %s, as %s", call.name, id)
                return provider_calls.Created(str(id))
            case provider_calls.Destroy():
                self._provider.destroy(call.id)
                log.info("the pool has destroyed %s", call.id)
                return provider_calls.Destroyed()

    def _order(self, call: provider_calls.Create) -> providers.Order:
        node = node_of(call.type, self._settings.types[call.type])
        room = node.capacity
        token = ""
        arguments = [*self._flags, f"--name={call.name}", f"--cpus={show_milli(room.milli_cpus)}"]
        arguments += [f"--memory={room.memory}", f"--gpus={show_milli(room.milli_gpus)}"]
        arguments.append(f"--disk={node.disk}")
        if node.site:
            arguments.append(f"--site={node.site}")
        arguments += (f"--label={key}={value}" for key, value in node.labels.items())
        if self._home.secured:
            life = self._settings.boot_timeout + TOKEN_MARGIN_SECONDS
            token = self._home.authority.grant(Role.TOKEN, call.name, life, False).as_token()
            now = self._reactor.seconds()
            Audit(self._home.folder).record(now, "pool", "framework", "grant token", name=call.name)
        return providers.Order(call.name, call.type, call.zone, call.again, arguments, token)
