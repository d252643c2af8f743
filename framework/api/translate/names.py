"""Names for containers that were given none."""

import random
from collections.abc import Callable

_FIRST = (
    "amber brisk calm deep eager fair gentle hardy idle jolly keen level misty nimble open plain "
    "quiet ready salty snug steady swift taut tidy trim true vivid warm wide windy"
).split()
_SECOND = (
    "anchor barge beacon berth bollard bosun buoy cabin capstan cargo cleat crane crate davit "
    "derrick dock ferry galley gangway gantry harbor hatch hawser hull jetty keel lantern mast "
    "pallet pier pilot quay rudder sextant skiff sloop tiller wharf winch yawl"
).split()


def random_name(is_taken: Callable[[str], bool], container_id: str) -> str:
    for _ in range(4):
        if not is_taken(name := f"{random.choice(_FIRST)}_{random.choice(_SECOND)}"):
            return name
    return f"{name}_{container_id[:8]}"
