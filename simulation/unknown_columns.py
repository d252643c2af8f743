"""Refuses a table in which a column that we do not know may hold a size or a time."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from stower.common.errors import StowerError
from stower.simulation.columns import MOMENTS, Vocabulary
from stower.simulation.table import Table, quoted

_SIZES = ("cpus", "memory", "gpus", "gpu_milli", "gpu_share", "gpu_memory", "flavor")
_NEAR_OTHER_WORDS = ("nodes", "count", "model")  # These are near notes, account and mode.
_SIZE_HINTS = {
    "gpus": r"gpu|gres|accel|\bcards?\b",
    "cpus": r"cpu|\bn?cores?\b|\bn?procs?\b|processor|thread",
    "memory": r"mem(?!ber|o\b)|\bram\b",
    "count": r"worker|replica|\binst|\bnodes\b|machines|servers",
}
# Such a column tells what was used, or of which kind, and not how much was asked for.
_NOT_A_SIZE = r"util|usage|used|peak|mean|avg|time|hours|type|model|\bid\b|name|vram|gpu mem"
_TIME_HINTS = {
    "submit": r"submi|arriv|creat|queued|release|\bdate\b|stamp|\bwhen\b|^time$",
    "duration": r"\bdur|elaps|run ?time|wall|length|exec|took|\bseconds|\bminutes|\bhours",
}
_MEANINGS = {
    "gpus": "the number of GPUs",
    "cpus": "the number of CPUs",
    "memory": "the memory",
    "count": "how many there are of each",
    "submit": "when each task arrives",
    "duration": "how long each task runs",
}


def check_sizes(table: Table, words: Vocabulary) -> None:
    missing = sorted({each.name for each in words.values()} - {*table.titles, *table.declined})
    misspellable = [name for name in missing if name not in _NEAR_OTHER_WORDS]
    for title in table.unknown:
        if nearest := get_close_matches(title.lower(), misspellable, n=1, cutoff=0.8):
            raise StowerError(
                f"{table.name}: unknown column {title!r}; did you mean {nearest[0]!r}? "
                f"{_fix(table, nearest[0], title)}"
            )
    if table.titles.keys().isdisjoint(_SIZES):
        raise StowerError(
            f"{table.name}, line {table.header.line}: the header has none of cpus, memory and "
            f"gpus; {table.found}. Name a column with {table.flag} gpus=TITLE, or add a header"
        )
    for column, hint in _SIZE_HINTS.items():
        if column in missing and not (column == "memory" and "memory_per_node" in table.titles):
            for title in _matching(_with_numbers(table), hint):
                if not re.search(_NOT_A_SIZE, _words_of(title)):
                    raise _doubt(table, column, title)


def check_gpus(table: Table) -> None:
    """On nodes that have GPUs, refuse an export that does not say which jobs used them."""
    if table.gpus_advice and "gpus" not in {*table.titles, *table.declined}:
        raise StowerError(
            f"{table.name} does not say which jobs had GPUs; {table.found}. If none did, give "
            f"{table.flag} gpus=. {table.gpus_advice}"
        )


def check_times(table: Table) -> None:
    """Waits need both arrivals and durations. If a table has one, any number may be the other."""
    known = {
        "submit": "submit" in table.titles,
        "duration": "duration" in table.titles or "end" in table.titles,
    }
    for column, hint in _TIME_HINTS.items():
        if known[column] or column in table.declined:
            continue
        numbers = _with_numbers(table)
        suspects = _matching(numbers, hint)
        if column == "submit":
            suspects += [title for title in numbers if _is_like_a_date(table.unknown[title])]
            suspects += [table.titles["start"]] if "start" in table.titles else []
        if any(known.values()):
            suspects += numbers
        if suspects:
            raise _doubt(table, column, suspects[0])
    if table.titles.keys() & {*MOMENTS, "duration"} == {"end"}:
        raise StowerError(
            f"{table.name}: it says when tasks ended, and not when they began; {table.found}. "
            f"Give {table.flag} submit=TITLE, or --ignore-times"
        )


def _with_numbers(table: Table) -> list[str]:
    """Return the unknown titles whose first value is an amount or a date."""
    return [
        title
        for title, value in table.unknown.items()
        if re.match(r"[-+.]?\d|gpu:", value) or _is_like_a_date(value)
    ]


def _is_like_a_date(value: str) -> bool:
    return bool(re.search(r"\d[-/]\d\d?[-/]\d|\d:\d\d|\b(19|20)\d\d$(?<=[ .]....)", value))


def _words_of(title: str) -> str:
    return re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title)).lower().strip()


def _matching(titles: Iterable[str], hint: str) -> list[str]:
    return [title for title in titles if re.search(hint, _words_of(title))]


def _doubt(table: Table, column: str, title: str) -> StowerError:
    return StowerError(
        f"{table.name}: no known column gives {_MEANINGS[column]}, but {title!r} may; "
        f"{table.found}. {_fix(table, column, title)}"
    )


def _fix(table: Table, column: str, title: str) -> str:
    example = {"memory": "gb", "duration": "min"}.get(column)
    unit = f" (or with a unit, as in {column}_{example}=)" if example else ""
    return (
        f"Give {table.flag} {column}={quoted(title)}{unit}, or {table.flag} {column}= "
        "if the file has no such column"
    )
