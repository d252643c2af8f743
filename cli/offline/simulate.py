"""`stower simulate`."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tqdm import tqdm

from stower.cli.base import config
from stower.cli.base.output import add_format_option, print_json
from stower.cli.base.parser import Parser, UsageError, checked, complain
from stower.cli.offline.summary import print_summary
from stower.common.config.settings import FrameworkSettings, PoolSettings
from stower.common.errors import StowerError
from stower.common.text.units import parse_seconds
from stower.framework.core.model.policy import Policy
from stower.simulation import report
from stower.simulation.cluster import Simulation
from stower.simulation.columns import NODE_COLUMNS, TASK_COLUMNS, Column, Vocabulary, squashed
from stower.simulation.formats.reading import NODE_FLAG, TASK_FLAG
from stower.simulation.table import Choices
from stower.simulation.timestamps import DATE_ORDERS
from stower.simulation.trace import Hints, read_trace

_PICTURES = (".png", ".svg", ".pdf")
_POOL_SETTINGS = "types min_machines max_machines budget price_factor idle_limit"
BOOT_SECONDS = 60.0


def simulate(parser: Parser, argv: list[str]) -> None:
    parser.epilog = (
        "Nodes have the columns name, cpus, memory, gpus. Tasks have those, and submit and "
        "duration. Without these two, tasks arrive in the file's order and never end, and one "
        "that does not fit is passed over. The tasks may also be the output of `sacct -P` or of "
        "`stower history --format csv`, an SWF file, or a research trace."
    )
    add = parser.add_argument
    add("--nodes", type=Path, metavar="CSV", help="may be left out if there is a pool")
    add("--tasks", type=Path, metavar="FILE", required=True)
    for flag, words, example in (
        (TASK_FLAG, TASK_COLUMNS, "the tasks, as in submit=Queued or duration_min=Took"),
        (NODE_FLAG, NODE_COLUMNS, "the nodes, as in memory_gb=Size"),
    ):
        add(
            flag,
            type=checked(partial(_parse_choice, words)),
            action="append",
            default=[],
            metavar="OURS=THEIRS",
            help=f"name a column of {example}; OURS= says that there is none",
        )
    add("--date-order", type=str.lower, choices=DATE_ORDERS, help="of dates such as 02/03/26")
    add("--placements", type=Path, metavar="FILE", help="write a CSV of name,node,gpus")
    add("--plot", type=Path, metavar="FILE", help=f"draw a picture: {', '.join(_PICTURES)}")
    add("--ignore-times", action="store_true", help="as if the tasks had no time columns")
    add_format_option(parser)
    add("--boot-time", type=checked(parse_seconds), metavar="TIME", help="of a pool (default: 60s)")
    only = (*Policy.__struct_fields__, "flavors", *_POOL_SETTINGS.split())
    config.add_options(parser, FrameworkSettings, PoolSettings, only=only)
    args = parser.parse(argv)
    given = config.Config(args)
    settings = config.build(FrameworkSettings, given.given("framework"))
    pool = config.build(PoolSettings, given.given("pool"))
    if not pool.types and (not args.nodes or given.given("pool") or args.boot_time is not None):
        raise UsageError("give --nodes, or a pool with types, as in --config examples/pool.toml")
    if (boot := BOOT_SECONDS if args.boot_time is None else args.boot_time) >= pool.boot_timeout:
        raise UsageError("--boot-time: no machine would join within the pool's boot_timeout")
    _check_outputs(list(filter(None, (args.nodes, args.tasks))), args.placements, args.plot)
    if args.node_column and not args.nodes:
        raise UsageError(f"{NODE_FLAG} goes with --nodes")
    hints = Hints(_choices(args.column), _choices(args.node_column), args.date_order)
    trace = read_trace(args.nodes, args.tasks, settings, args.ignore_times, hints)
    if pool.types and (args.plot or not trace.timed):
        raise UsageError("a pool takes tasks with times, and no --plot")
    for note in trace.notes:
        complain(note)

    simulation = Simulation(trace, Policy.of(settings, pool), boot)
    with tqdm(total=len(trace.tasks), unit=" tasks", leave=False, disable=None) as bar:
        simulation.run(bar.update)
    summary = report.summarize(trace, simulation)
    if args.placements:
        with _writing(args.placements), args.placements.open("w", encoding="utf-8") as file:
            report.write_placements(trace.tasks, file)
    if args.plot:
        from stower.simulation.plot import draw

        with _writing(args.plot):
            draw(trace, simulation.samples, summary, args.plot)
    if args.format == "json":
        print_json(summary)
    else:
        print_summary(summary)


def _parse_choice(words: Vocabulary, text: str) -> tuple[Column, str]:
    ours, equals, theirs = text.partition("=")
    column = words.get(squashed(ours))
    if not equals or not column or not column.name:
        names = ", ".join(dict.fromkeys(each.name for each in words.values() if each.name))
        raise StowerError(f"{text!r} is not OURS=THEIRS, where OURS is one of {names}")
    return column, theirs.strip()


def _choices(pairs: list[tuple[Column, str]]) -> Choices:
    names = [column.name for column, _ in pairs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"the column {repeated[0]} is given twice")
    return dict(pairs)


def _check_outputs(inputs: list[Path], placements: Path | None, plot: Path | None) -> None:
    """Check the output paths before the simulation, which may take long."""
    if plot and plot.suffix.lower() not in _PICTURES:
        raise UsageError(f"--plot: the file's name must end in one of {', '.join(_PICTURES)}")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise StowerError("--plot needs matplotlib: install Stower with its extra, as '.[plot]'")
    for path in filter(None, (placements, plot)):
        if path.resolve() in map(Path.resolve, inputs):
            raise UsageError(f"{path} is an input, and is not to be written over")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise StowerError(
                f"cannot write {path}: it is a folder, or its folder is missing or closed"
            )


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StowerError(f"cannot write {path}: {error.strerror}") from None
