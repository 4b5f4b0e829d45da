"""Parses a call of any command as that command would, without running it."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from agent.cli import CFN_HELPERS
from agent.cli.main import COMMANDS, function_name, hint_for_unknown_command, import_command
from agent.errors import AgentError


def parse_call(words: Sequence[str]) -> argparse.Namespace:
    """Return the call's options, or raise what the command would for bad usage."""
    name, *arguments = words
    # The values of rehearse's flags name files, which its parser reads.
    if name in ("--version", "-V", "help", "rehearse") or name.startswith("_"):
        return argparse.Namespace()
    if name not in COMMANDS:
        raise AgentError("bad_usage", "there is no such command", hint_for_unknown_command(name))

    # A command's module has `parse_COMMAND`, or for one of the cfn helpers, `COMMAND_parser`.
    module = import_command(name)
    if name in CFN_HELPERS:
        make_parser = getattr(module, f"{function_name(name)}_parser")
        values, _positionals = make_parser().parse_args(arguments)
        return argparse.Namespace(**vars(values))

    parse = getattr(module, f"parse_{name}")
    options: argparse.Namespace = parse(arguments)
    return options
