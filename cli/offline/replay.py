"""`stower replay`."""

from collections import Counter
from pathlib import Path

from stower.cli.base.parser import Parser
from stower.common.text.units import plural, printable
from stower.framework.replay import Replay


def replay(parser: Parser, argv: list[str]) -> int:
    parser.add_argument("file", type=Path, metavar="FILE", help="from --record, or written by hand")
    parser.epilog = "Exits with 1 if a decision differs from the recorded one."
    replayed = Replay(parser.parse(argv).file)
    decisions = differences = 0
    for step in replayed:
        place = f"line {step.line} at {step.at:.3f} s"
        made = Counter(decision for decision, _ in step.decisions)
        expected = made if step.recorded is None else Counter(step.recorded)
        for decision, why in step.decisions:
            mark = (
                "   <- DIFFERS: not in the recording" if made[decision] > expected[decision] else ""
            )
            print(printable(f"{place}: {decision}{f' ({why})' if why else ''}{mark}"))
        for decision in expected - made:
            print(printable(f"{place}: {decision}   <- DIFFERS: recorded, and not decided now"))
        decisions += len(step.decisions)
        differences += step.differs
    for name, reason in replayed.still_queued():
        print(printable(f"still queued: {name}: {reason}"))
    verdict = f"{plural(differences, 'line')} with a difference" if differences else "none differs"
    print(f"{plural(decisions, 'decision')}; {verdict}")
    return int(differences > 0)
