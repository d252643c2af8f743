"""Turns the job options that a user gave a client into labels, which the cluster then checks."""

from collections.abc import Iterable

from stower.common.api.job_flags import JOB_FLAGS

_LIST_LABELS = {flag.label for flag in JOB_FLAGS if flag.is_list}


def merge_labels(given: Iterable[tuple[str, str]], count: int | None) -> dict[str, str]:
    """Join the values of a repeated list option. Of any other label the last value wins.

    A gang that is given without a size has the size of the array, `count`.
    """
    labels: dict[str, str] = {}
    for label, text in given:
        if label in labels and label in _LIST_LABELS:
            labels[label] += f",{text}"
        else:
            labels[label] = text
    if count and "stower.gang" in labels and ":" not in labels["stower.gang"]:
        labels["stower.gang"] += f":{count}"
    return labels
