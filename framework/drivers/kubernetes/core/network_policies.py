"""The NetworkPolicies that let only published ports be reached from outside a user's pods.

Policies add up. One for each user admits that user's pods, and others admit anyone to published
ports. Those go by the ports' names, so a few policies serve all pods.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

from stower.framework.drivers.kubernetes.core.objects import OWNER, USER

Json = dict[str, Any]
_PORTS_IN_A_POLICY = 16


def user_label(user: str) -> str:
    """A label's value cannot hold every name, so this is a hash."""
    return hashlib.sha256(user.encode()).hexdigest()[:24]


def port_name(protocol: str, position: int) -> str:
    return f"{protocol}-{position}"


def policies(owner: str, user: str, protocols: Iterable[str]) -> dict[str, Json]:
    """Return, by name, the policies for a pod that publishes one port of each of `protocols`."""
    own_pods = {"matchLabels": {OWNER: owner, USER: user_label(user)}}
    rules: dict[str, tuple[Json, Json]] = {}
    rules[f"user-{user_label(user)}"] = (own_pods, {"from": [{"podSelector": own_pods}]})
    # A pod of an earlier release has no user, and a policy that selected it would cut it off.
    all_pods = {
        "matchLabels": {OWNER: owner},
        "matchExpressions": [{"key": USER, "operator": "Exists"}],
    }
    for position, protocol in enumerate(protocols):
        first = position - position % _PORTS_IN_A_POLICY
        ports = [
            {"protocol": protocol.upper(), "port": port_name(protocol, each)}
            for each in range(first, first + _PORTS_IN_A_POLICY)
        ]
        rules[f"published-{port_name(protocol, first)}"] = (all_pods, {"ports": ports})
    return {
        (name := f"stower-{owner}-{suffix}"): {
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": {"name": name, "labels": {OWNER: owner}},
            "spec": {"podSelector": selector, "policyTypes": ["Ingress"], "ingress": [rule]},
        }
        for suffix, (selector, rule) in rules.items()
    }
