"""`stower units` writes the systemd units of the three daemons."""

import os
import shlex
import sys
from pathlib import Path

from stower.cli.base.parser import Parser
from stower.common.errors import StowerError

_UNITS = Path(__file__).with_name("systemd")
_PROGRAM_IN_UNITS = "/usr/local/bin/stower"


def units(parser: Parser, argv: list[str]) -> None:
    parser.epilog = (
        "The units run this copy of stower, and replace files of the same names. "
        "Run `systemctl daemon-reload` afterwards."
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="such as /etc/systemd/system")
    folder = parser.parse(argv).folder
    program = os.path.abspath(sys.argv[0])
    if not os.access(program, os.X_OK):
        raise StowerError(f"systemd could not run {program}; use the installed `stower` command")
    # In a unit, a single % would begin a specifier.
    quoted = shlex.quote(program).replace("%", "%%")
    for unit in sorted(_UNITS.glob("*.service")):
        target = folder / unit.name
        try:
            target.write_text(unit.read_text().replace(_PROGRAM_IN_UNITS, quoted))
        except OSError as error:
            raise StowerError(f"cannot write {target}: {error.strerror}") from None
        print(target)
