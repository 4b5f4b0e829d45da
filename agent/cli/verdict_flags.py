"""The flags that `run` and `install` share, which say how a launch is judged and reported."""

from __future__ import annotations

import argparse
import re

from agent.cli.arguments import Parser

REPORT_ONLY = "--report-only"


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
    parser.add_argument(
        "--evidence", metavar="URL", type=_evidence, default="", help="where a failure's logs go: s3://BUCKET/PREFIX/"
    )
    parser.add_switch(
        REPORT_ONLY,
        help="store and upload the verdict, but tell no stack, hook or wait handle, and remove nothing",
    )


def _evidence(text: str) -> str:
    if not text:
        return ""
    if not text.isprintable() or not re.fullmatch(r"s3://[^/\s]+(/.*)?", text):
        raise argparse.ArgumentTypeError("write it as s3://BUCKET/PREFIX/")
    return text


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
