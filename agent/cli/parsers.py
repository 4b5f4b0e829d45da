"""Parses a call of any command as that command would, without running it."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Sequence

from agent.cli import CFN_HELPERS
from agent.cli.main import COMMANDS
from agent.errors import AgentError, suggestion


def parse_call(words: Sequence[str]) -> argparse.Namespace:
    """Raises what the command would for bad usage."""
    name, *arguments = words
    # The values of rehearse's flags name files, which its parser reads.
    if name in ("--version", "-V", "help", "rehearse") or name.startswith("_"):
        return argparse.Namespace()
    if name not in COMMANDS:
        advice = suggestion(name, [command for command in COMMANDS if not command.startswith("_")])
        raise AgentError("bad_usage", "there is no such command", advice or "see bootstrap-agent --help")
    module = importlib.import_module(f"agent.cli.{COMMANDS[name][0]}")
    if name in CFN_HELPERS:
        parser = getattr(module, f"{name.replace('-', '_')}_parser")()
        return argparse.Namespace(**vars(parser.parse_args(arguments)[0]))
    options: argparse.Namespace = getattr(module, f"parse_{name}")(arguments)
    return options
