"""argparse, made to raise instead of exiting."""

from __future__ import annotations

import argparse
import os
import re
from typing import Any, NoReturn

from agent.cli.output import say
from agent.durations import parse_duration
from agent.errors import AgentError, suggestion
from agent.host.layout import ROOT_VARIABLE, Layout

# `validate` writes this where a call in a script has a variable, and such a value passes. No real argument can hold it.
UNKNOWN = "\0"


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, width=100)  # to measure the terminal, argparse would import shutil


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, *examples: str) -> None:
        epilog = "examples:\n" + "\n".join(f"  bootstrap-agent {command} {example}".rstrip() for example in examples)
        super().__init__(
            f"bootstrap-agent {command}",
            description=description,
            epilog=epilog,
            formatter_class=_Formatter,
            allow_abbrev=False,
        )

    def add_vars(self, help: str = "set vars.KEY, over the config's own; may be repeated") -> None:
        self.add_argument("--var", metavar="KEY=VALUE", type=assignment, action="append", default=[], help=help)

    def error(self, message: str) -> NoReturn:
        unknown = re.match(r"unrecognized arguments:.*? (--[\w-]+)", message)
        advice = unknown and suggestion(unknown[1], list(self._option_string_actions))
        raise AgentError("bad_usage", message, advice or f"see {self.prog} --help")

    def print_help(self, file: Any = None) -> None:
        say(self.format_help(), end="")

    def _get_value(self, action: argparse.Action, arg_string: str) -> Any:
        if UNKNOWN in arg_string:
            return arg_string
        return super()._get_value(action, arg_string)

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if UNKNOWN not in str(value):
            super()._check_value(action, value)


def duration(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def positive_duration(text: str) -> float:
    if not (seconds := duration(text)):
        raise argparse.ArgumentTypeError("it must be more than zero")
    return seconds


def assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError("write it as KEY=VALUE")
    return key, value


def may_write(layout: Layout) -> bool:
    return os.geteuid() == 0 or layout.moved


def require_root(layout: Layout, command: str) -> None:
    if not may_write(layout):
        hint = f"use sudo; or set {ROOT_VARIABLE} to a directory; or try the config with `bootstrap-agent rehearse`"
        raise AgentError("bad_usage", f"{command} needs root", hint)
