"""Offers and filters. All of an agent's free room goes to the first framework that will have it."""

import itertools
import time
from collections import Counter
from dataclasses import dataclass

from tests.support.mesos import resources
from tests.support.mesos.agent import TERMINAL

INTERVAL = 0.1


@dataclass
class Offer:
    id: str
    framework: object
    agent: object
    resources: Counter


class Allocator:
    def __init__(self):
        self.offers = {}
        self._ids = itertools.count(1)

    def free(self, agent):
        taken = [task.resources for task in agent.tasks if task.state not in TERMINAL]
        taken += (offer.resources for offer in self.offers.values() if offer.agent is agent)
        return agent.total - sum(taken, Counter())

    def allocate(self, frameworks, agents):
        for framework in frameworks:
            if framework.stream and not framework.suppressed:
                made = [*filter(None, (self._offer(framework, agent) for agent in agents))]
                if made:
                    framework.send("OFFERS", offers=list(map(_show, made)))

    def _offer(self, framework, agent):
        free = resources.for_role(self.free(agent), framework.role)
        if not (agent.registered and agent.active) or agent.deactivated:
            return None
        if resources.amount(agent.total, "gpus") and "GPU_RESOURCES" not in framework.capabilities:
            return None
        if resources.amount(free, "cpus") < 0.01 and resources.amount(free, "mem") < 32:
            return None
        for hidden, refused, until in framework.filters:
            if hidden is agent and free <= refused and until > time.monotonic():
                return None
        offer = Offer(f"O{next(self._ids)}", framework, agent, free)
        self.offers[offer.id] = offer
        return offer

    def refuse(self, framework, agent, refused, call):
        seconds = call.get("filters", {}).get("refuse_seconds", 5)
        if seconds := 5 if seconds < 0 else seconds:
            framework.filters.append((agent, refused, time.monotonic() + max(seconds, INTERVAL)))

    def withdraw(self, framework=None, agent=None):
        """Only those of an agent are rescinded in so many words."""
        for offer in list(self.offers.values()):
            if framework is offer.framework or agent is offer.agent:
                del self.offers[offer.id]
                if agent:
                    offer.framework.send("RESCIND", offer_id={"value": offer.id})


def _show(offer):
    role = offer.framework.role
    return {
        "id": {"value": offer.id},
        "framework_id": {"value": offer.framework.id},
        "agent_id": {"value": offer.agent.id},
        "hostname": offer.agent.hostname,
        "allocation_info": {"role": role},
        "resources": resources.show(offer.resources, role),
    }
