"""Reads what a user asks of a volume: its `stower.*` labels, and the option `size`."""

from collections.abc import Callable
from typing import Any

from stower.common.config.parsers import parse_name
from stower.common.docker.labels import OWNER
from stower.common.errors import StowerError, unknown
from stower.framework.core.model.option_values import parse_choice, parse_size
from stower.framework.core.model.rules import parse_rules
from stower.framework.core.model.shared import Access, Terms

_LABELS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "stower.size": ("size", parse_size),
    "stower.constraint": ("constraints", parse_rules),
    "stower.access": ("access", lambda text: parse_choice("access mode", Access, text)),
    "stower.sticky": ("sticky", parse_name),
}


def _local_driver_options(config: dict[str, Any]) -> dict[str, str]:
    """Another driver's options are passed on unread, since only that driver knows their meaning."""
    if config.get("Driver") in (None, "", "local"):
        return config.get("DriverOpts") or {}
    return {}


def read_terms(config: dict[str, Any]) -> Terms:
    """Read the terms from the body of a request to create a volume."""
    labels = config.get("Labels") or {}
    given = []
    for label, text in labels.items():
        if label in _LABELS:
            given.append((f"label {label}", text, *_LABELS[label]))
        elif label.lower().startswith("stower.") and label != OWNER:
            raise unknown("label of a volume", label, _LABELS)
    for option, text in _local_driver_options(config).items():
        if option == "size" and "stower.size" not in labels:
            given.append(("option size", text, "size", parse_size))
        elif f"stower.{option.lower()}" in _LABELS:
            raise StowerError(
                f"option {option}: give it as the label stower.{option.lower()} alone"
            )
    fields = {}
    for place, text, field, parse in given:
        try:
            fields[field] = parse(text)
        except StowerError as error:
            raise StowerError(f"{place}: {error}") from None
    return Terms(**fields)
