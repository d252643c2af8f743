"""Names for containers that were given none."""

import random
from collections.abc import Container

_FIRST = (
    "amber brisk calm deep eager fair gentle hardy idle jolly keen level misty nimble open plain "
    "quiet ready salty snug steady swift taut tidy trim true vivid warm wide windy"
).split()
_SECOND = (
    "anchor barge beacon berth bollard bosun buoy cabin capstan cargo cleat crane crate davit "
    "derrick dock ferry galley gangway gantry harbor hatch hawser hull jetty keel lantern mast "
    "pallet pier pilot quay rudder sextant skiff sloop tiller wharf winch yawl"
).split()


def random_name(taken: Container[str], container_id: str) -> str:
    for _ in range(4):
        if (name := f"{random.choice(_FIRST)}_{random.choice(_SECOND)}") not in taken:
            return name
    return f"{name}_{container_id[:8]}"
