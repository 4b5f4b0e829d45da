"""The flags that `run` and `install` share, which say how a launch is judged."""

from __future__ import annotations

import argparse
import re

from agent.cli.arguments import Parser


def add_verdict_flags(parser: Parser) -> None:
    parser.add_repeated(
        "--ready",
        metavar="TARGET",
        type=_ready_target,
        help="also wait for this: a unit, an http(s):// URL, tcp://host:port or a path; may be repeated",
    )
    parser.add_repeated(
        "--ignore",
        metavar="NAME",
        type=_unit_or_module,
        help="a unit, or a module of cloud-init, whose failure is only a warning; may be repeated",
    )
    parser.add_argument(
        "--on-failure",
        metavar="WORD",
        choices=("unhealthy", "keep", "poweroff"),
        help="unhealthy, keep or poweroff: over the config's on_failure, and known even if the config cannot be read",
    )


def _ready_target(text: str) -> str:
    # This is slow to load, and a run without --ready must not wait for it before its guard is armed.
    from agent.steps.probe import READY_TARGET

    try:
        return str(READY_TARGET.convert(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it {error}") from None


def _unit_or_module(text: str) -> str:
    if not re.fullmatch(r"[\w@:.\\-]+", text):
        raise argparse.ArgumentTypeError("name one unit or module, such as nginx.service or phone_home")
    return text
