"""The state machine between the framework's core and a Mesos master."""

from collections.abc import Iterable

from stower.common.config.settings import MesosSettings
from stower.common.model.protocol import (
    Accept,
    Decline,
    Demand,
    Fault,
    Forget,
    Kill,
    Remove,
    Resync,
    Revoke,
    TaskState,
)
from stower.common.model.values import Value
from stower.common.runtime.step import Core
from stower.framework.core.model.container import ContainerView
from stower.framework.core.model.events import ClusterLost, Confirm
from stower.framework.drivers.foreign.core.cluster_cache import ClusterCache
from stower.framework.drivers.foreign.core.runs import Run, Runs
from stower.framework.drivers.mesos.core import events, messages, room
from stower.framework.drivers.mesos.core.agents import Agents
from stower.framework.drivers.mesos.core.launches import task_info
from stower.framework.drivers.mesos.core.offers import Offers
from stower.framework.drivers.mesos.core.tasks import Tasks

LIST_SECONDS = 30.0


class MesosCore(Core[events.Event, Value]):
    def __init__(
        self, now: float, containers: Iterable[ContainerView], settings: MesosSettings
    ) -> None:
        super().__init__()
        context = self.context
        context.now = now
        self._role = settings.role
        self._cache = ClusterCache(context)
        self.runs: Runs = Runs(
            context, self._cache, containers, lambda run: self._tasks.review(run)
        )
        self.agents = Agents(self._cache, self.runs, settings)
        self._tasks = Tasks(context, self._cache, self.agents, self.runs, self._role)
        self._offers = Offers(context, self._cache, self._role)
        self._declines: list[Decline] = []

    def _apply(self, event: events.Event) -> None:
        match event:
            case events.Connected():
                self.agents.replace_all(event.state.get_agents.agents)
                self._tasks.connected(event.framework_id, event.state.get_tasks)
                self._offers.end_all()
                self._cache.connect()
                self._list_later()
            case ClusterLost():
                self._offers.end_all()
                self._cache.lose(event.reason)
            case events.Rejected():
                for run in filter(None, map(self.runs.live.get, event.tasks)):
                    self.runs.end(run, TaskState.FAILED, f"Mesos refused it: {event.message}")
            case messages.MesosMessage():
                self._from_mesos(event)
            case Demand():
                self._offers.demand(event)
            case Accept():
                self._accept(event)
            case Decline():
                self._declines.append(event)
            case Kill():
                self.runs.kill(event)
            case Remove():
                self.runs.remove(event)
            case Confirm():
                self._tasks.stored(event)
            case Forget():
                self.agents.forget(event.instance)
            case Resync():
                self._list()
            case Revoke():
                self.context.emit(event)
            # The driver acknowledges and reconciles by itself, and the API refuses all other calls.
            case _:
                pass

    def _from_mesos(self, event: messages.MesosMessage) -> None:
        match event:
            case messages.Offers():
                for offer in event.offers:
                    self._offers.receive(offer, self.agents.names.get(offer.agent_id.value))
            case messages.Rescind():
                self._offers.rescind(event.offer_id.value)
            case messages.Update():
                self._tasks.status(event.status)
            case messages.TaskAdded():
                self._tasks.added(event.task)
            case messages.TaskUpdated():
                self._tasks.updated(event)
            case messages.AgentAdded():
                self.agents.add(event.agent)
                self._tasks.agent_changed(event.agent.agent_info.id.value)
            case messages.AgentRemoved():
                self.agents.remove(event.agent_id.value)
                self._tasks.agent_changed(event.agent_id.value)
            case messages.Agents():
                named = set(self.agents.names)
                self.agents.refresh(event.agents)
                for agent in sorted(self.agents.names.keys() - named):
                    self._tasks.agent_changed(agent)

    def _decide(self) -> None:
        declines, self._declines = self._declines, []
        # Declines wait for the end of the step, because the step's demand decides their filters.
        for each in declines:
            self._offers.decline(each.offers)
        self._offers.settle()

    def _list(self) -> None:
        self.context.emit(events.ListAgents())
        self._list_later()

    def _list_later(self) -> None:
        self.context.after(LIST_SECONDS, "list", self._list)

    def _accept(self, accept: Accept) -> None:
        offers = self._offers.take(accept.offers)
        known = self._cache.nodes.get(accept.node)
        agent = known.node.instance if known else ""
        offered = [
            r for each in offers or () if each.agent_id.value == agent for r in each.resources
        ]
        unspent = room.OfferedResources(room.usable(offered, self._role))
        infos = []
        launched = []
        for task in accept.tasks:
            run = self.runs.launch(task, accept.node, agent)
            if resources := unspent.take(task.claim):
                infos.append(task_info(task, agent, resources))
                launched.append(run)
                self._tasks.review(run)
            else:
                self._drop(run)
        if infos:
            self._offers.accept(accept.node, accept.offers, infos)
            self._tasks.reconcile_soon(launched)
        else:
            self._offers.decline(accept.offers)

    def _drop(self, run: Run) -> None:
        agent = self.agents.registered.get(run.instance)
        usable = room.usable(agent.total_resources, self._role) if agent else []
        for port in run.claim.ports:
            if agent and not room.with_port(usable, port.number):
                spans = (
                    span for each in usable if each.name == "ports" for span in each.ranges.range
                )
                listed = ", ".join(f"{each.begin}-{each.end}" for each in spans) or "none"
                message = f"{run.node} does not offer the port {port.number}; its ports: {listed}"
                self.runs.end(run, TaskState.DROPPED, message, Fault.UNKNOWN)
                return
        self.runs.end(run, TaskState.DROPPED, "the offer has ended")
