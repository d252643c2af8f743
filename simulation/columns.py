"""The columns of nodes and tasks: our names, the other titles that mean the same, and units."""

import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from typing import NamedTuple

from stower.common.text.units import GIB, KIB, MIB, TIB
from stower.framework.core.model.options import LABELS


def _scales(scales: Mapping[str, int | str]) -> dict[str, Decimal]:
    return {word: Decimal(scale) for words, scale in scales.items() for word in words.split()}


SECONDS = _scales(
    {
        "us": "1e-6",
        "ms": "1e-3",
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
    }
)
BYTES = _scales(
    {
        "b bytes": 1,
        "k kb ki kib": KIB,
        "m mb mi mib": MIB,
        "g gb gi gib": GIB,
        "t tb ti tib": TIB,
    }
)
PROCESSORS = _scales({"m milli": "1e-3", "percent": "1e-2", "core cores count": 1})
MOMENTS = ("submit", "start", "end")
UNITS = {
    **dict.fromkeys(("cpus", "gpus"), PROCESSORS),
    **dict.fromkeys(("memory", "memory_per_node", "gpu_memory"), BYTES),
    **dict.fromkeys((*MOMENTS, "duration", "time_limit", "queue_timeout"), SECONDS),
}
OPTION_COLUMNS = {
    field.option.keyword: field for field in LABELS.values() if field.option.has_column
}


class Column(NamedTuple):
    name: str  # A column with no name is known to be of no use, and is ignored without a note.
    unit: str = ""  # A bare number is in this unit.


Vocabulary = dict[str, Column]  # The keys are squashed titles. Of two titles, the earlier wins.


def squashed(title: str) -> str:
    """Return what `Memory (GB)`, `memory_gb` and `MemoryGB` have in common."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", title).lower())


def vocabulary(titles: Mapping[str, str], unused: str = "") -> Vocabulary:
    """`titles` maps each of our names, or NAME:UNIT, to other titles, with spaces between them.

    Our name is a title too. Any title of an amount may end in a unit, as `runtime_min` does.
    """
    words = {squashed(title): Column("") for title in unused.split()}
    for key, others in titles.items():
        name, _, fixed_unit = key.partition(":")
        for title in map(squashed, others.split() if fixed_unit else (name, *others.split())):
            words[title] = Column(name, fixed_unit)
            for unit in () if fixed_unit else UNITS.get(name, ()):
                words.setdefault(title + unit, Column(name, unit))
                words.setdefault(f"{title}in{unit}", Column(name, unit))
    return words


_SIZES = {
    "cpus": "cpu cores vcpus num_cpu num_cpus cpu_num ncpus cpu_count num_cores",
    "memory": "mem ram",
    "gpus": "gpu num_gpu num_gpus gpu_num ngpus gpu_count number_of_gpus",
}
NODE_COLUMNS = vocabulary(
    {
        "name": "sn node node_name hostname host machine machine_id",
        **_SIZES,
        "cpus:cores": "cap_cpu",
        "memory:gb": "cap_mem",
        "gpus:count": "cap_gpu gpu_capacity_num",
        "model": "gpu_model gpu_type",
        "site": "",
        "labels": "",
        "count": "quantity",
    },
    unused="single_gpu_mem",
)
TASK_COLUMNS = vocabulary(
    {
        "name": "task job_id task_id job_name task_name job id",
        **_SIZES,
        "memory_per_node": "mem_per_node mem_per_pod",
        "model": "gpu_spec gpu_model",
        "submit": "submit_time submitted submitted_time submitted_at submission_time arrival "
        "arrival_time creation_time",
        "start": "start_time started started_at scheduled_time",
        "end": "end_time ended finish_time finished finished_at deletion_time",
        "duration": "runtime elapsed",
        "nodes": "num_nodes node_num nnodes",
        "count": "",
        "labels": "",
        **dict.fromkeys(OPTION_COLUMNS, ""),
        "user": "username user_id",
    },
    unused="qos pod_phase state status",
) | {"gpumilli": Column("gpu_milli")}  # In Alibaba's trace, this is the part of one GPU.
