"""Amounts as people write and read them."""

import re
from collections.abc import Sequence

from stower.common.errors import StowerError

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40
# Characters that can move a terminal's cursor or reorder its text, except tabs and line ends.
STEERING = "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)"
_NUMBER = r"([0-9]{1,18}(?:\.[0-9]{0,18})?|\.[0-9]{1,18})"
_BYTES = {"": 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_LARGEST = (1 << 62) - 1


def _scaled(number: str, factor: int) -> tuple[int, int]:
    """Multiply a decimal number exactly. Return the whole part, and a rest that is 0 if exact."""
    whole, _, decimals = number.partition(".")
    return divmod(int(whole + decimals) * factor, int("1" + "0" * len(decimals)))


def parse_milli(text: str) -> int:
    """Read a number of CPUs or GPUs, in thousandths."""
    if not re.fullmatch(_NUMBER, text.strip()) or float(text.strip()) > 1_000_000:
        raise StowerError(f"{text!r} is not a number from 0 to 1000000, such as 2 or 0.5")
    milli, rest = _scaled(text.strip(), 1000)
    if rest:
        raise StowerError(f"{text!r} has more than three decimals")
    return milli


def parse_bytes(text: str) -> int:
    """Read a size. As in Docker, k, m, g and t are powers of 1024."""
    match = re.fullmatch(_NUMBER + r" ?(?:([kmgt])i?)?b?", text.strip().lower())
    if not match or (size := _scaled(match[1], _BYTES[match[2] or ""])[0]) > _LARGEST:
        raise StowerError(f"{text!r} is not a size such as 512m or 8g")
    return size


def parse_seconds(text: str) -> float:
    """Read a duration: a number of seconds, or parts with units such as 1h30m."""
    word = text.strip().lower()
    if re.fullmatch(_NUMBER, word):
        return float(word)
    part = _NUMBER + r" ?(ms|s|m|h|d)"
    if len(word) > 64 or not re.fullmatch(f"(?:{part})+", word):
        raise StowerError(f"{text!r} is not a duration such as 30s, 10m or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, word))


def parse_int(text: str, low: int = 0, high: int = 1_000_000) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,18}", text.strip()) or not low <= int(text) <= high:
        raise StowerError(f"{text!r} is not a whole number from {low} to {high}")
    return int(text)


def parse_bool(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise StowerError(f"{text!r} is neither true nor false")
    return word in ("true", "yes", "on", "1")


def show_milli(milli: int) -> str:
    return f"{milli // 1000}.{milli % 1000:03}".rstrip("0").rstrip(".")


def show_bytes(size: int) -> str:
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{size / unit:.2f}".rstrip("0").rstrip(".") + f" {name}"
    return f"{size} B"


def show_money(amount: float) -> str:
    return f"{amount:.2f}" if amount >= 1 else re.sub(r"0{1,2}$", "", f"{amount:.4f}")


def show_age(seconds: float) -> str:
    """Round a time span the way that `docker ps` does, since scripts match on it."""
    whole = int(seconds)
    hours = int(seconds / 3600 + 0.5)
    if whole < 1:
        return "Less than a second"
    if whole < 60:
        return plural(whole, "second")
    if whole < 3600:
        return "About a minute" if whole < 120 else f"{whole // 60} minutes"
    if hours < 48:
        return "About an hour" if hours == 1 else f"{hours} hours"
    days = hours // 24
    for limit, length, name in ((14, 1, "days"), (60, 7, "weeks"), (730, 30, "months")):
        if days < limit:
            return f"{days // length} {name}"
    return f"{days // 365} years"


def show_seconds(seconds: float) -> str:
    """Show a duration as `parse_seconds` reads it. From a minute on, round to whole seconds."""
    if seconds < 60:
        return f"{seconds:.3g}s"
    minutes, rest = divmod(round(seconds), 60)
    parts = ((minutes // 1440, "d"), (minutes // 60 % 24, "h"), (minutes % 60, "m"), (rest, "s"))
    return "".join(f"{number}{unit}" for number, unit in parts if number)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def printable(text: str) -> str:
    """Escape whatever could steer a terminal or break a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def harmless(text: str) -> str:
    """Like `printable`, for text that may have several lines."""
    return re.sub(STEERING, lambda match: ascii(match[0])[1:-1], text)
