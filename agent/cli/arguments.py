"""What the commands share for reading their arguments: a parser that raises instead of exiting, and types."""

from __future__ import annotations

import argparse
import os
import re
from typing import Any, Callable, NoReturn

from agent.cli.output import say
from agent.durations import parse_duration
from agent.errors import AgentError, suggestion
from agent.host.layout import ROOT_VARIABLE, Layout

# `validate` writes this where a call in a script has a variable, and such a value passes. No real argument can hold it.
UNKNOWN = "\0"
_HELP_WIDTH = 100


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        # Without a width, argparse would import shutil to measure the terminal.
        super().__init__(prog, width=_HELP_WIDTH)


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, *examples: str) -> None:
        example_lines = [f"  bootstrap-agent {command} {example}".rstrip() for example in examples]
        super().__init__(
            f"bootstrap-agent {command}",
            description=description,
            epilog="\n".join(["examples:", *example_lines]),
            formatter_class=_Formatter,
            allow_abbrev=False,
        )

    def add_switch(self, *flags: str, help: str) -> None:
        self.add_argument(*flags, action="store_true", help=help)

    def add_repeated(self, flag: str, *, metavar: str, type: Callable[[str], object] = str, help: str) -> None:
        """Add a flag whose values are gathered in a list."""
        self.add_argument(flag, metavar=metavar, type=type, action="append", default=[], help=help)

    def add_vars(self, help: str = "set vars.KEY, over the config's own; may be repeated") -> None:
        self.add_repeated("--var", metavar="KEY=VALUE", type=assignment, help=help)

    def takes_value(self, flag: str) -> bool:
        action = self._option_string_actions.get(flag)
        return action is not None and action.nargs != 0

    def error(self, message: str) -> NoReturn:
        hint = ""
        unknown_flag = re.match(r"unrecognized arguments:.*? (--[\w-]+)", message)
        if unknown_flag:
            hint = suggestion(unknown_flag[1], list(self._option_string_actions))
        raise AgentError("bad_usage", message, hint or f"see {self.prog} --help")

    def print_help(self, file: Any = None) -> None:
        say(self.format_help(), end="")

    # argparse converts and checks each value in these two methods. Both let an unknown value through.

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
    seconds = duration(text)
    if seconds == 0:
        raise argparse.ArgumentTypeError("it must be more than zero")
    return seconds


def assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError("write it as KEY=VALUE")
    return key, value


def may_write(layout: Layout) -> bool:
    return os.geteuid() == 0 or layout.moved


def require_root(layout: Layout, command: str) -> None:
    if not may_write(layout):
        hint = f"use sudo; or set {ROOT_VARIABLE} to a directory; or try the config with `bootstrap-agent rehearse`"
        raise AgentError("bad_usage", f"{command} needs root", hint)
