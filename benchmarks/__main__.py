"""python -m benchmarks [NAME...]: run the named benchmarks, or all, and print one table."""

import argparse
import dataclasses
import json

from benchmarks import overhead, recovery, streams
from stower.cli.output import print_table
from tests.support.tools import ROOT

BENCHMARKS = {
    "overhead": overhead.run,
    "streams": streams.run,
    "recovery": recovery.run,
    "kills": recovery.kills,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
names = parser.parse_args().names or list(BENCHMARKS)
if unknown := set(names) - set(BENCHMARKS):
    parser.error(f"no benchmark is named {unknown.pop()}")

rows = [dataclasses.asdict(result) for name in names for result in BENCHMARKS[name]()]
print_table([[column.upper() for column in rows[0]], *(row.values() for row in rows)])
(ROOT / "build").mkdir(exist_ok=True)
(ROOT / "build/bench.json").write_text(json.dumps(rows, indent=2))
