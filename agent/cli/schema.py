"""`schema`: prints the config's JSON Schema."""

from __future__ import annotations

import argparse
import json

from agent.cli.arguments import Parser
from agent.cli.output import say
from agent.config.schema import json_schema


def parse_schema(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "schema",
        "Print the config's JSON Schema, for an editor's completion and checks. To use it, start a config with:\n"
        "  # yaml-language-server: $schema=bootstrap-agent.schema.json",
        "> bootstrap-agent.schema.json",
    )
    return parser.parse_args(arguments)


def schema(arguments: list[str]) -> int:
    parse_schema(arguments)
    say(json.dumps(json_schema(), indent=2))
    return 0
