"""`schema`."""

from __future__ import annotations

import json

from agent.cli.arguments import Parser
from agent.cli.output import say
from agent.config.schema import json_schema


def schema(arguments: list[str]) -> int:
    Parser(
        "schema",
        "Print the config's JSON Schema, for an editor's completion and checks. To use it, start a config with:\n"
        "  # yaml-language-server: $schema=bootstrap-agent.schema.json",
        "> bootstrap-agent.schema.json",
    ).parse_args(arguments)
    say(json.dumps(json_schema(), indent=2))
    return 0
