"""`validate`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from agent.cfn.template import template_problems
from agent.cli.arguments import Parser
from agent.cli.output import say
from agent.config.cautions import cautions
from agent.config.loader import Document, Loader
from agent.config.problems import ConfigError, Position, Problem
from agent.config.sources import beside, is_remote, read_document
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.redaction import SECRETS, public_url
from agent.steps.options import Expression
from agent.terminal import printable


def validate(arguments: list[str]) -> int:
    parser = Parser(
        "validate",
        "Check configs or scripts offline, and list every problem as file:line:column: message.\n"
        "Local includes are followed. Of a CloudFormation template, each AWS::CloudFormation::Init is checked.\n"
        "Exits 0 if all are valid, else 1.",
        "web.yaml",
        "configs/*.yaml --var stage=prod",
    )
    parser.add_argument("files", metavar="FILE", nargs="+", help="a config, a script or a template, or - for stdin")
    parser.add_vars("a var that `run` will be given")
    options = parser.parse_intermixed_args(arguments)
    invalid = False
    for file in options.files:
        problems = _problems(file, dict(options.var))
        valid = all(problem.warning for problem in problems)
        lines = [str(problem) for problem in problems]
        if valid:
            lines.append(f"{file}: valid")
        say(printable(SECRETS.mask("\n".join(lines))))
        invalid |= not valid
    return int(invalid)


def _problems(file: str, given_vars: Collection[str]) -> list[Problem]:
    if is_remote(file):
        return [Problem(Position(public_url(file)), "validate works offline: download the file first")]
    loader = Loader(_local_include, given_vars)
    try:
        document = read_document(file, None, Deadline())
        if (of_template := template_problems(document)) is not None:
            return of_template
        plan = loader.load(document)
    except ConfigError as error:
        return loader.problems or error.problems
    except AgentError as error:
        return [Problem(Position(file), error.message)]
    return [*loader.problems, *cautions(plan)]


def _local_include(item: Any, parent: Document, _settings: Mapping[str, Any]) -> Document | None:
    source = beside(parent.source, item)
    return None if isinstance(item, Expression) or is_remote(source) else read_document(source, None, Deadline(5))
