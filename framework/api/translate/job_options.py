"""Reads a container's job options from its labels, and from classic Swarm's variables.

The options themselves are listed in `framework/core/model/options.py`.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import msgspec

from stower.common.config.settings import FrameworkSettings
from stower.common.docker.labels import ON_CONTAINERS
from stower.common.errors import StowerError, unknown
from stower.common.model.resources import WHOLE, Resources
from stower.common.model.values import replace
from stower.common.text.units import show_seconds
from stower.framework.core.model.option_values import LONGEST_VALUE, OnPreempt
from stower.framework.core.model.options import LABELS, JobOptions, OptionField, RequestedOptions
from stower.framework.core.model.rules import MOST_RULES, Rule, parse_rule
from stower.framework.core.model.spec import Flavor, Restart, Spec

Parse = Callable[[str], Any]
_DEFAULTS = msgspec.structs.asdict(JobOptions())


def _swarm_rules(text: str) -> tuple[Rule, ...]:
    try:
        rules = msgspec.json.decode(text, type=list[str])
    except ValueError:
        raise StowerError('it is not a JSON list, such as ["disk==ssd"]') from None
    return tuple(map(parse_rule, rules[: MOST_RULES + 1]))


def _swarm_rule(text: str) -> tuple[Rule, ...]:
    return (parse_rule(text),)


# Classic Swarm has its own names and syntax for some of the options.
_SWARM_LABELS: dict[str, tuple[OptionField, Parse]] = {
    "com.docker.swarm.constraints": (LABELS["stower.constraint"], _swarm_rules),
    "com.docker.swarm.affinities": (LABELS["stower.affinity"], _swarm_rules),
}
_SWARM_VARIABLES: dict[str, tuple[OptionField, Parse]] = {
    "constraint": (LABELS["stower.constraint"], _swarm_rule),
    "affinity": (LABELS["stower.affinity"], _swarm_rule),
    "reschedule": (LABELS["stower.reschedule"], LABELS["stower.reschedule"].option.parse),
}


def is_swarm_variable(entry: str) -> bool:
    name, colon, _ = entry.partition(":")
    return bool(colon) and name in _SWARM_VARIABLES


def read_options(labels: Mapping[str, str], env: Iterable[str] = ()) -> RequestedOptions:
    values: dict[str, Any] = {}
    for place, text, field, parse in _given_options(labels, env):
        try:
            if field.option.most:
                values[field.name] = values.get(field.name, ()) + parse(text)
                if len(values[field.name]) > field.option.most:
                    raise StowerError(f"the limit is {field.option.most} {field.name}")
            elif len(text) > LONGEST_VALUE:
                raise StowerError(f"the limit is {LONGEST_VALUE} characters")
            else:
                values[field.name] = parse(text)
        except StowerError as error:
            raise StowerError(f"{place}: {error}") from None
    return RequestedOptions(**values)


def _given_options(
    labels: Mapping[str, str], env: Iterable[str]
) -> Iterator[tuple[str, str, OptionField, Parse]]:
    """Yield, for each option that was given, its place, its text, its field and its parser."""
    for label, text in labels.items():
        if field := LABELS.get(label):
            yield f"label {label}", text, field, field.option.parse
        elif label in _SWARM_LABELS:
            yield f"label {label}", text, *_SWARM_LABELS[label]
        elif label in ON_CONTAINERS and not text:
            continue  # An image that was committed from a container carries these labels, empty.
        elif label in ("stower.count", "stower.each", "stower.each-line"):
            flag = label.replace("stower.", "--")
            raise StowerError(
                f"label {label}: one request makes one container; use `stower run {flag}`"
            )
        elif label.lower().startswith("stower."):
            raise unknown("label", label, LABELS)
    for entry in filter(is_swarm_variable, env):
        name, _, text = entry.partition(":")
        yield f"-e {name}", text, *_SWARM_VARIABLES[name]


def _read_some(labels: Mapping[str, str], *wanted: str) -> RequestedOptions:
    return read_options({label: labels[label] for label in wanted if label in labels})


def volume_options(labels: Mapping[str, str]) -> RequestedOptions:
    """Read only the options about volumes, which the code that knows the mounts applies."""
    return _read_some(labels, "stower.sticky", "stower.volume-size")


def asks_to_wait_for_start(labels: Mapping[str, str]) -> bool | None:
    """Return None if the label is not given."""
    return _read_some(labels, "stower.wait-for-start").wait_for_start


def waits_for_start(spec: Spec, settings: FrameworkSettings) -> bool:
    if (asked := asks_to_wait_for_start(spec.labels)) is not None:
        return asked
    # Such a job is meant to wait, perhaps for others that its client has yet to start.
    is_meant_to_wait = spec.gang or spec.dependencies or spec.not_before
    return spec.user in settings.wait_for_start and not is_meant_to_wait


def flavor(settings: FrameworkSettings, name: str) -> Flavor:
    """Find a flavor by its exact name, or else by its name in another letter case."""
    for known, size in settings.flavors.items():
        if name == known or (name not in settings.flavors and name.lower() == known.lower()):
            return Flavor(known, Resources(size.cpus, size.memory, size.gpus))
    raise StowerError(f"label stower.flavor: {unknown('flavor', name, settings.flavors, True)}")


def with_options(spec: Spec, options: RequestedOptions, settings: FrameworkSettings) -> Spec:
    """Return `spec` with all the options applied, except those about volumes."""
    if options.group and not (options.sticky_names or options.split):
        raise StowerError("label stower.group: it goes with stower.sticky or stower.split")
    if options.flavor_names:
        if options.gpu_share:
            raise StowerError("label stower.flavor: it gives the size; leave out stower.gpu-share")
        spec = replace(spec, flavors=tuple(flavor(settings, name) for name in options.flavor_names))
        spec = replace(spec, resources=spec.least)
    if options.gpu_share:
        if spec.resources.milli_gpus > WHOLE or spec.all_gpus:
            raise StowerError("label stower.gpu-share: it is a part of one GPU; leave --gpus out")
        spec = replace(spec, resources=replace(spec.resources, milli_gpus=options.gpu_share))
    if options.gpu_memory:
        is_sized = options.gpu_share or spec.flavors or spec.all_gpus
        if is_sized or spec.resources.milli_gpus not in (0, WHOLE):
            raise StowerError(
                "label stower.gpu-memory: it is a part of one GPU; leave out --gpus, "
                "stower.gpu-share and stower.flavor"
            )
        spec = replace(spec, resources=replace(spec.resources, milli_gpus=1))
    if options.on_preempt:
        spec = replace(spec, preemptible=True)
    if spec.resources.milli_gpus and settings.default_idle_timeout:
        spec = replace(spec, idle_timeout=settings.default_idle_timeout)
    if options.reschedule:
        spec = replace(spec, reschedule_after=settings.reschedule_after)
    given = {
        name: getattr(options, name)
        for name, default in _DEFAULTS.items()
        if getattr(options, name) != default
    }
    spec = replace(spec, **given)
    spec = replace(spec, time_limit=_time_limit(options.time_limit, settings))
    check_combination(spec)
    return spec


def _time_limit(asked: float | None, settings: FrameworkSettings) -> float | None:
    if asked is None:
        return settings.default_time_limit or settings.max_time_limit or None
    check_time_limit(asked, settings, "label stower.time-limit")
    return None if asked == math.inf else asked


def check_time_limit(asked: float, settings: FrameworkSettings, place: str) -> None:
    if 0 < settings.max_time_limit < asked:
        raise StowerError(
            f"{place}: the longest on this cluster is {show_seconds(settings.max_time_limit)}; "
            "an operator can give a job more with `stower update`"
        )


def check_combination(spec: Spec) -> None:
    """Refuse an option that would have no effect, or that another option would defeat."""
    if spec.restart is not Restart.NO:
        if spec.gang:
            raise StowerError(
                "label stower.gang: a member cannot have a restart policy, which would start it "
                "alone; use stower.retries"
            )
        if spec.retries:
            raise StowerError("label stower.retries: it cannot go with a restart policy")
    if spec.gang and spec.on_preempt is OnPreempt.SUSPEND:
        raise StowerError(
            "label stower.on-preempt: a member of a gang cannot be suspended, since the others "
            "would time out; use stower.preemptible"
        )
    if spec.gang_failure and not spec.gang:
        raise StowerError("label stower.gang-failure: it goes with stower.gang")
    if spec.retry_on and not spec.retries:
        raise StowerError("label stower.retry-on: it goes with stower.retries")
    if spec.warn and spec.warn.seconds >= (spec.time_limit or 0):
        lead = show_seconds(spec.warn.seconds)
        raise StowerError(f"label stower.warn: it needs a stower.time-limit of more than {lead}")
