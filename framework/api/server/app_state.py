"""What all requests share: the way to the core and back, and what is kept between requests."""

from collections import Counter
from collections.abc import Callable
from weakref import WeakValueDictionary

from twisted.internet.defer import DeferredLock

from stower.common.config.settings import FrameworkSettings
from stower.common.http.exchange import HttpError
from stower.common.model.values import Payload, replace
from stower.common.runtime.waiting import Reactor, spawn
from stower.common.service.health import Health
from stower.common.service.home import Home
from stower.common.stores import Store, Trouble
from stower.common.stores.upload_store import UploadStore
from stower.framework.api.server import image_transfer
from stower.framework.api.server.accounts import Accounts
from stower.framework.api.server.anonymous_volumes import left_behind
from stower.framework.api.server.answers import Answers
from stower.framework.api.server.builders import Builders
from stower.framework.api.server.container_limit import ContainerLimit
from stower.framework.api.server.counters import Counters
from stower.framework.api.server.delivery import Deliveries
from stower.framework.api.server.engine_info import EngineInfo
from stower.framework.api.server.event_log import EventLog
from stower.framework.api.server.forecasts import Forecasts
from stower.framework.api.server.history import History
from stower.framework.api.server.live_settings import LiveSettings
from stower.framework.api.server.log_tails import LogTails
from stower.framework.api.server.node_summary import NodeSummarizer
from stower.framework.api.server.nodes import NodeClient
from stower.framework.api.server.upload_delivery import UploadDelivery
from stower.framework.api.server.watchers import Watchers
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.events import (
    Answer,
    Code,
    Command,
    CopyImage,
    CreateContainer,
    CreateShared,
    Notice,
    Refreshed,
    RemoveContainer,
    SendUpload,
    StartContainer,
    SubmitArray,
)
from stower.framework.core.queries.queries import Queries
from stower.framework.drivers import Driver
from stower.framework.drivers.abilities import Abilities

_NEW_WORK = (CreateContainer, StartContainer, CreateShared, SubmitArray)
_CREATIONS = (CreateContainer, SubmitArray)


class WriteRefusedError(HttpError):
    def __init__(self, trouble: Trouble) -> None:
        super().__init__(*trouble)
        self.trouble = trouble


class AppState:
    def __init__(
        self,
        reactor: Reactor,
        queries: Queries,
        epoch: int,
        driver: Driver,
        abilities: Abilities,
        live_settings: LiveSettings,
        submit: Callable[..., object],
        store: Store,
        home: Home,
        health: Health,
        history: History,
        log_tails: LogTails,
        uploads: UploadStore,
    ) -> None:
        self.reactor = reactor
        self.queries = queries
        self.abilities = abilities
        self.live_settings = live_settings
        self.submit = submit
        self.store = store
        self._last_refusal: Trouble | None = None
        self.home = home
        self.accounts = Accounts(home.folder)
        self.health = health
        self.history = history
        self.forecasts = Forecasts(reactor, queries, history)
        self.log_tails = log_tails
        self._answers = Answers(epoch)
        self.nodes = NodeClient(reactor, queries.nodes, driver, self._answers)
        self.engine_info = EngineInfo(reactor, queries.nodes, self.nodes)
        self.uploads = uploads
        self._upload_delivery = UploadDelivery(reactor, uploads, self.nodes, queries.containers)
        self.container_limit = ContainerLimit(reactor, queries.containers, live_settings)
        self.node_summary = NodeSummarizer(reactor, queries.nodes)
        self.counters = Counters()
        self.events = EventLog()
        self.watchers = Watchers()
        self.deliveries = Deliveries()
        self.builders = Builders(queries.nodes)
        # A cluster that listens on neither TCP nor a public socket is one person's.
        self.has_many_users = home.secured or bool(self.settings.public_socket)
        self.private_pulls: Counter[str] = Counter()  # These bring new names, with credentials.
        self.credentials: dict[tuple[str, str], Payload] = {}  # The key is a user and a repository.
        self.sizes: dict[ContainerView, dict[str, int]] = {}  # These terminals have yet to start.
        self._turns: WeakValueDictionary[str, DeferredLock] = WeakValueDictionary()

    @property
    def settings(self) -> FrameworkSettings:
        return self.live_settings.current

    async def ask(self, command: Command, user: str | None) -> Answer:
        if isinstance(command, _NEW_WORK):
            self.require_working_store()

        def send(number: int) -> None:
            with self.container_limit.arriving(command, user):
                self.submit(replace(command, request=number))

        try:
            answer = await self._answers.to(send)
        except WriteRefusedError as refused:
            raise self._unstored(command, refused.trouble) from None
        if isinstance(command, _CREATIONS) and answer.code is Code.DONE:
            self._last_refusal = None
        return answer

    def require_working_store(self) -> None:
        if trouble := self.store.trouble():
            raise HttpError(*trouble)

    def write_refused(self) -> None:
        """Answer every request that waits, since none of them could be told of success now."""
        if trouble := self.store.trouble():
            self._last_refusal = trouble
            self._answers.fail_all(WriteRefusedError(trouble))

    def store_warning(self) -> str:
        """Say why the store takes no new work, or that none was tried since it last refused."""
        if trouble := self.store.trouble():
            return trouble.message
        if self._last_refusal:
            return f"no container has been created since this failure: {self._last_refusal.message}"
        return ""

    def _unstored(self, command: Command, trouble: Trouble) -> HttpError:
        """The core has taken the command in. A creation is undone, and all else stays in force."""
        may_have_run = isinstance(command, SubmitArray) and command.rest is not None
        if may_have_run or not isinstance(command, _CREATIONS):
            outcome = "This request may still take effect, once it can be stored"
            return HttpError(trouble.status, f"{trouble.message}. {outcome}")
        members = command.members if isinstance(command, SubmitArray) else (command,)
        self.submit(*(RemoveContainer(member.id, force=True) for member in members))
        return HttpError(trouble.status, f"{trouble.message}. Nothing was created")

    def perform(self, effect: Answer | Notice | Refreshed | CopyImage | SendUpload) -> None:
        if isinstance(effect, Answer):
            self._answers.give(effect)
        elif isinstance(effect, CopyImage):
            spawn(self._copy_image(effect))
        elif isinstance(effect, SendUpload):
            self._upload_delivery.send(effect)
        elif isinstance(effect, Refreshed):
            self._answers.give(Answer(effect.id))
        else:
            self.events.add_notice(effect)
            self.counters.add(effect)
            if effect.action == "destroy":
                for record in left_behind(self.queries.shared, effect):
                    self.submit(CreateShared(record))
            self.watchers.tell(effect)

    async def _copy_image(self, order: CopyImage) -> None:
        self.submit(await image_transfer.carry_out(self.reactor, self.nodes, self.queries, order))

    def publish(self, container: ContainerView, action: str, **attributes: str) -> None:
        """Add an event that the core has no part in to `docker events`."""
        now = self.reactor.seconds()
        self.events.add_notice(
            Notice(action, now, container.definition, container.status, attributes)
        )

    def name_turn(self, image: str) -> DeferredLock:
        """Return the lock that a push holds while it has borrowed an image's plain name."""
        return self._turns.setdefault(image, DeferredLock())

    def turn(self, container: ContainerView) -> DeferredLock:
        """Return the lock for changes to one container that take several steps."""
        return self._turns.setdefault(container.id, DeferredLock())
