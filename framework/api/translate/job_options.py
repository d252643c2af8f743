"""Reads the labels, and classic Swarm's variables, that say how a container is to be scheduled."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any, NamedTuple, TypeVar

import msgspec

from stower.common.config.settings import FrameworkSettings, parse_name, parse_strategy
from stower.common.docker.labels import ON_CONTAINERS
from stower.common.errors import StowerError, unknown
from stower.common.model.protocol import is_name
from stower.common.model.resources import WHOLE, Resources
from stower.common.model.values import replace
from stower.common.text.units import (
    MIB,
    parse_bool,
    parse_bytes,
    parse_int,
    parse_milli,
    parse_seconds,
)
from stower.framework.core.model.rules import MOST_RULES, Rule, parse_rule, parse_rules
from stower.framework.core.model.spec import Flavor, Gang, Restart, Spec, Split

LARGEST_GANG = 4096  # Every member's environment lists them all.
MOST_NAMES, _LONGEST_LIST = 8, 299  # Of flavors, sites or sticky volumes.

Choice = TypeVar("Choice", bound=Enum)


def _wants_rescheduling(text: str) -> bool:
    if text.strip().lower() not in ("on-node-failure", "no"):
        raise unknown("value", text, ("on-node-failure", "no"))
    return text.strip().lower() != "no"


def _time_limit(text: str) -> float:
    if not 0 < (seconds := parse_seconds(text)) < math.inf:
        raise StowerError("it must be more than 0, such as 30s or 2h; leave it out for no limit")
    return seconds


def _gpu_share(text: str) -> int:
    if text.strip().endswith("%") and (number := text.strip()[:-1]).isdecimal():
        raise StowerError(f"{text!r} is not a fraction; did you mean {int(number) / 100:g}?")
    if not 0 < (milli := parse_milli(text)) <= WHOLE:
        raise StowerError(f"{text!r} is not a part of one GPU, such as 0.25; for more, use --gpus")
    return milli


def _gang(text: str) -> Gang:
    name, colon, size = (part.strip() for part in text.rpartition(":"))
    if not colon or not is_name(name):
        example = f"{size}:4" if not colon and is_name(size) and not size.isdecimal() else "train:4"
        raise StowerError(f"{text[:80]!r} is not NAME:SIZE, such as {example}")
    try:
        return Gang(name, parse_int(size, 1, LARGEST_GANG))
    except StowerError as error:
        raise StowerError(f"its size {error}; write {name}:4, for example") from None


def _user(text: str) -> str:
    if not (name := text.strip()) or len(name) > 63 or not name.isprintable() or name == "*":
        raise StowerError(f"{text[:80]!r} is not a name of up to 63 printable characters")
    return name


def _swarm_list(text: str) -> tuple[Rule, ...]:
    try:
        return tuple(map(parse_rule, msgspec.json.decode(text, type=list[str])[: MOST_RULES + 1]))
    except ValueError:
        raise StowerError('it is not a JSON list, such as ["disk==ssd"]') from None


def parse_choice(what: str, kind: type[Choice], text: str) -> Choice:
    try:
        return kind(text.strip().lower().replace("_", "-"))
    except ValueError:
        raise unknown(what, text, (each.value for each in kind), listed=True) from None


def parse_size(text: str) -> int:
    if (size := parse_bytes(text)) < MIB:
        raise StowerError(f"{text!r} is less than 1m; give a unit, as in 512m or 10g")
    return size


def parse_names(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(re.findall(r"[^\s,;|]+", text)))
    if not 0 < len(names) <= MOST_NAMES or len(text) > _LONGEST_LIST:
        raise StowerError(f"give from 1 to {MOST_NAMES} names, with commas between them")
    return names


def _sites(text: str) -> tuple[Rule, ...]:
    return (Rule("site", "|".join(map(parse_name, parse_names(text)))),)


Parse = Callable[[str], Any]
LABELS: dict[str, tuple[str, Parse]] = {
    "stower.priority": ("priority", lambda text: parse_int(text, -1_000_000)),
    "stower.queue-timeout": ("queue_timeout", parse_seconds),
    "stower.time-limit": ("time_limit", _time_limit),
    "stower.reschedule": ("reschedule", _wants_rescheduling),
    "stower.preemptible": ("preemptible", parse_bool),
    "stower.constraint": ("constraints", parse_rules),
    "stower.affinity": ("affinities", parse_rules),
    "stower.strategy": ("strategy", parse_strategy),
    "stower.gpu-share": ("gpu_share", _gpu_share),
    "stower.gang": ("gang", _gang),
    "stower.user": ("user", _user),
    "stower.supervisor": ("supervisor", parse_bool),
    "stower.flavor": ("flavors", parse_names),
    "stower.site": ("constraints", _sites),
    "stower.split": ("split", lambda text: parse_choice("split", Split, text)),
    "stower.group": ("group", parse_name),
    "stower.sticky": ("sticky", parse_names),
    "stower.volume-size": ("volume_size", parse_size),
}
_SWARM_LABELS: dict[str, tuple[str, Parse]] = {
    "com.docker.swarm.constraints": ("constraints", _swarm_list),
    "com.docker.swarm.affinities": ("affinities", _swarm_list),
}
_SWARM_VARIABLES: dict[str, tuple[str, Parse]] = {
    "constraint": ("constraints", lambda text: (parse_rule(text),)),
    "affinity": ("affinities", lambda text: (parse_rule(text),)),
    "reschedule": ("reschedule", _wants_rescheduling),
}


def is_swarm_variable(entry: str) -> bool:
    name, colon, _ = entry.partition(":")
    return bool(colon) and name in _SWARM_VARIABLES


def read_options(labels: Mapping[str, str], env: Iterable[str] = ()) -> dict[str, Any]:
    given = []
    for label, text in labels.items():
        inherited = label in ON_CONTAINERS and not text  # From an image that was committed.
        if found := LABELS.get(label) or _SWARM_LABELS.get(label):
            given.append((f"label {label}", text, *found))
        elif label.lower().startswith("stower.") and not inherited:
            raise unknown("label", label, LABELS)
    for name, _, text in (entry.partition(":") for entry in env if is_swarm_variable(entry)):
        given.append((f"-e {name}", text, *_SWARM_VARIABLES[name]))
    options: dict[str, Any] = {}
    for place, text, field, parse in given:
        try:
            rules = field in ("constraints", "affinities")
            options[field] = options.get(field, ()) + parse(text) if rules else parse(text[:300])
            if rules and len(options[field]) > MOST_RULES:
                raise StowerError(f"the limit is {MOST_RULES} {field}")
        except StowerError as error:
            raise StowerError(f"{place}: {error}") from None
    return options


class VolumeOptions(NamedTuple):
    sticky: tuple[str, ...]
    size: int


def volume_options(labels: Mapping[str, str]) -> VolumeOptions:
    """Of labels that have been read before. `with_options` leaves these to who knows the mounts."""
    sticky, size = labels.get("stower.sticky"), labels.get("stower.volume-size")
    return VolumeOptions(parse_names(sticky) if sticky else (), parse_size(size) if size else 0)


def flavor(settings: FrameworkSettings, name: str) -> Flavor:
    for known, size in settings.flavors.items():
        if name == known or (name not in settings.flavors and name.lower() == known.lower()):
            return Flavor(known, Resources(size.cpus, size.memory, size.gpus))
    raise StowerError(f"label stower.flavor: {unknown('flavor', name, settings.flavors, True)}")


def with_options(spec: Spec, options: Mapping[str, Any], settings: FrameworkSettings) -> Spec:
    fields = {name: each for name, each in options.items() if name not in ("sticky", "volume_size")}
    if "group" in options and not ("sticky" in options or "split" in options):
        raise StowerError("label stower.group: it goes with stower.sticky or stower.split")
    if names := fields.pop("flavors", ()):
        if "gpu_share" in options:
            raise StowerError("label stower.flavor: it gives the size; leave out stower.gpu-share")
        spec = replace(spec, flavors=tuple(flavor(settings, name) for name in names))
        fields["resources"] = spec.least
    if share := fields.pop("gpu_share", 0):
        if spec.resources.milli_gpus > WHOLE or spec.all_gpus:
            raise StowerError("label stower.gpu-share: it is a part of one GPU; leave --gpus out")
        fields["resources"] = replace(spec.resources, milli_gpus=share)
    if fields.pop("reschedule", False):
        fields["reschedule_after"] = settings.reschedule_after
    check_gang(spec := replace(spec, **fields))
    return spec


def check_gang(spec: Spec) -> None:
    alone = {
        "a restart policy": spec.restart is not Restart.NO,
        "stower.reschedule": spec.reschedule_after is not None,
        "stower.preemptible": spec.preemptible,
    }
    if spec.gang and (option := next(filter(alone.get, alone), None)):
        raise StowerError(
            f"label stower.gang: a member cannot have {option}, which would start it alone"
        )
