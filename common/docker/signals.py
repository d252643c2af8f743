"""Signals by name or number, as Docker reads them. The numbers are Linux's, on every system."""

from stower.common.errors import StowerError

_NAMES = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP "
    "TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
)
NUMBERS = {
    **{name: number for number, name in enumerate(_NAMES.split(), 1)},
    "IOT": 6,
    "CLD": 17,
    "POLL": 29,
    "RTMIN": 34,
    "RTMAX": 64,
    **{f"RTMIN+{offset}": 34 + offset for offset in range(1, 16)},
    **{f"RTMAX-{offset}": 64 - offset for offset in range(1, 15)},
}
SIGTERM = NUMBERS["TERM"]
# These signals do not end a process that has no handler for them.
HARMLESS = frozenset(NUMBERS[n] for n in "CHLD CONT STOP TSTP TTIN TTOU URG WINCH".split())


def parse_signal(text: str) -> int:
    if text.isascii() and text.isdecimal() and len(text) < 3 and 1 <= int(text) <= 64:
        return int(text)
    if (number := NUMBERS.get(text.upper().removeprefix("SIG"))) is None:
        raise StowerError(f"invalid signal: {text[:40]}")
    return number
