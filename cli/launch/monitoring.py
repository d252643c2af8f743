"""The options for a daemon's monitoring port and log format."""

import argparse
import os

from stower.cli.base.parser import Parser, checked
from stower.common.config.addresses import Endpoint, endpoints
from stower.common.errors import StowerError, unknown

LOG_FORMATS = ("text", "json")


def add_options(parser: Parser, whose: str = "its") -> None:
    parser.add_argument(
        "--monitor",
        type=checked(_address),
        metavar="[IP:]PORT",
        help=f"serve {whose} /metrics, /healthz and /readyz to anyone (default IP: 127.0.0.1)",
    )
    parser.add_argument(
        "--log-format",
        type=checked(_log_format),
        default=os.environ.get("STOWER_LOG_FORMAT", "text"),
        metavar="FORMAT",
        help="text or json (default: $STOWER_LOG_FORMAT, or text)",
    )


def monitor_flags(args: argparse.Namespace) -> list[str]:
    return [f"--monitor={args.monitor}"] if args.monitor else []


def _address(text: str) -> Endpoint:
    first, *others = endpoints(f"127.0.0.1:{text}" if text.strip().isdecimal() else text, 0)
    is_ip = ":" in first.host or first.host.replace(".", "").isdecimal()
    if others or not (first.port and is_ip):
        raise StowerError(f"{text[:80]!r} is not a port, or an address such as 0.0.0.0:9464")
    return first


def _log_format(text: str) -> str:
    if (word := text.strip().lower()) not in LOG_FORMATS:
        raise unknown("format", text, LOG_FORMATS, listed=True)
    return word
