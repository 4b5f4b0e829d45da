"""`validate`: checks configs, userdata and templates, offline."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Mapping
from typing import Any

from agent.cfn.template import template_problems
from agent.cli.arguments import Parser
from agent.cli.output import say, say_masked
from agent.cli.parsers import parse_call
from agent.config.cautions import cautions
from agent.config.loader import Document, Loader
from agent.config.problems import ConfigError, Position, Problem
from agent.config.sources import beside, document_of, is_remote, name_of, read_document, read_source
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.redaction import public_url
from agent.steps.options import Expression
from agent.terminal import STDOUT, printable
from agent.tools.preflight.checks import Preflight, first_line_problems
from agent.tools.preflight.forms import Userdata, as_userdata

_INCLUDE_SECONDS = 5


def parse_validate(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "validate",
        "Check configs, scripts or userdata offline, and list every problem as file:line:column: message.\n"
        "Local includes are followed. Of a CloudFormation template, each AWS::CloudFormation::Init is checked.\n"
        "Userdata may be a script, a #cloud-config or multipart, and in gzip or base64.\n"
        "Exits 0 if all are valid, else 1.",
        "web.yaml",
        "configs/*.yaml --var stage=prod",
        "userdata.mime",
    )
    parser.add_argument(
        "files", metavar="FILE", nargs="+", help="a config, a script, userdata or a template; - for stdin"
    )
    parser.add_vars("a var that `run` will be given")
    return parser.parse_intermixed_args(arguments)


def validate(arguments: list[str]) -> int:
    options = parse_validate(arguments)
    code = 0
    for file in options.files:
        problems = _problems(file, dict(options.var))
        lines = [str(problem) for problem in problems]

        is_valid = all(problem.warning for problem in problems)
        if is_valid:
            lines.append(f"{file}: valid")
        else:
            code = 1
        say_masked("\n".join(lines), fd=STDOUT)
    return code


def _problems(file: str, given_vars: Collection[str]) -> list[Problem]:
    if is_remote(file):
        return [Problem(Position(public_url(file)), "validate works offline: download the file first")]

    loader = Loader(_local_include, given_vars)
    try:
        saved = read_source(file, None, Deadline())
        userdata = as_userdata(name_of(file), saved)
        if userdata:
            return _userdata_problems(userdata, given_vars)

        document = document_of(file, saved)
        problems_as_template = template_problems(document)
        if problems_as_template is not None:
            return problems_as_template

        plan = loader.load(document)
    except ConfigError as error:
        return loader.problems or error.problems
    except AgentError as error:
        return [Problem(Position(file), error.message)]
    return [*first_line_problems(document, parse_call), *loader.problems, *cautions(plan)]


def _userdata_problems(userdata: Userdata, given_vars: Collection[str]) -> list[Problem]:
    problems = Preflight(userdata, parse_call).problems(given_vars)
    if problems and userdata.is_base64:
        say(printable(f"{userdata.name}: this is base64, so the positions are those of the decoded text"))
    return problems


def _local_include(item: Any, parent: Document, _settings: Mapping[str, Any]) -> Document | None:
    """Read an include, or return None for one that cannot be found offline."""
    source = beside(parent.source, item)
    if isinstance(item, Expression) or is_remote(source):
        return None
    return read_document(source, None, Deadline(_INCLUDE_SECONDS))
