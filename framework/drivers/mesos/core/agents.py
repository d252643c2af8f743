"""Agents as nodes. A node is named after its host, and its instance is the agent's id."""

from stower.common.config.settings import MesosSettings
from stower.common.model.protocol import DOCKER, HOST, Node
from stower.common.model.resources import NOTHING
from stower.framework.drivers.foreign.core.cluster_cache import ClusterCache
from stower.framework.drivers.foreign.core.runs import Runs
from stower.framework.drivers.mesos.core import messages, room

USUAL_PORT = 5051


class Agents:
    def __init__(self, cache: ClusterCache, runs: Runs, settings: MesosSettings) -> None:
        self._cache = cache
        self._runs = runs
        self._role = settings.role
        self._runtimes = (DOCKER, HOST) if settings.allow_commands else (DOCKER,)
        self.registered: dict[str, messages.Agent] = {}  # The registered agents, by id.
        self.names: dict[str, str] = {}
        self._ids: dict[str, str] = {}
        # The agents of earlier runs count as unreachable until Mesos reports them.
        for name, agent in sorted(runs.places()):
            self.names[agent] = name
            self._ids[name] = agent
            cache.describe(Node(name, NOTHING, agent, self._runtimes), reachable=False)

    def replace_all(self, agents: tuple[messages.Agent, ...]) -> None:
        found = {each.agent_info.id.value: each for each in agents}
        for gone in sorted(self.registered.keys() - found.keys()):
            self.remove(gone)
        self.registered = found
        self.refresh(agents)

    def refresh(self, agents: tuple[messages.Agent, ...]) -> None:
        """Update only agents that are registered, since the list may be older than the events."""
        for each in agents:
            if each.agent_info.id.value in self.registered:
                self.add(each)

    def add(self, agent: messages.Agent) -> None:
        info = agent.agent_info
        self.registered[info.id.value] = agent
        if info.id.value not in self.names:
            if not agent.active:
                return
            self._name(info)
        labels = {each.name: each.text.value for each in info.attributes if each.text}
        labels |= {each.name: f"{each.scalar.value:g}" for each in info.attributes if each.scalar}
        node = Node(
            self.names[info.id.value],
            room.total(room.usable(agent.total_resources, self._role)),
            info.id.value,
            self._runtimes,
            address=agent.pid.partition("@")[2].rpartition(":")[0] or info.hostname,
            site=labels.get("site", ""),
            labels=labels,
        )
        drained = agent.deactivated or agent.drain_info is not None
        self._cache.describe(node, agent.active, "Mesos has deactivated it" if drained else "")

    def remove(self, agent: str) -> None:
        """Mark an agent as unreachable. It may return, with its tasks still running."""
        self.registered.pop(agent, None)
        if agent in self.names:
            self._cache.describe(self._cache.nodes[self.names[agent]].node, reachable=False)

    def forget(self, agent: str) -> None:
        if (name := self.names.pop(agent, None)) is not None:
            del self._ids[name]
            self._runs.lose_node(name, agent)

    def _name(self, info: messages.AgentInfo) -> None:
        name = info.hostname if info.port == USUAL_PORT else f"{info.hostname}-{info.port}"
        if (other := self._ids.get(name)) in self.registered and self.registered[other].active:
            name += f"-{info.id.value[-6:]}"
        elif other:  # This is the same machine, with a new agent id.
            self.forget(other)
        self.names[info.id.value] = name
        self._ids[name] = info.id.value
