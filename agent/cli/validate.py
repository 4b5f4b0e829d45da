"""`validate`: checks configs, userdata and templates, offline."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from agent.cfn.metadata import INIT
from agent.cfn.template import Template, init_problems, read_template
from agent.cli.arguments import Parser
from agent.cli.output import say, say_masked
from agent.cli.parsers import parse_call
from agent.cli.run_flags import salvage_options
from agent.config.cautions import cautions
from agent.config.loader import Document, Loader
from agent.config.problems import ConfigError, Position, Problem
from agent.config.sources import beside, document_of, is_remote, is_stream, name_of, read_document, read_source
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.redaction import public_url
from agent.steps.options import Expression
from agent.terminal import STDOUT, printable
from agent.tools.preflight.checks import Preflight, first_line_problems
from agent.tools.preflight.forms import Userdata, as_userdata

_INCLUDE_SECONDS = 5


class _Report(NamedTuple):
    problems: list[Problem]
    has_checked: bool = True


def parse_validate(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "validate",
        "Check configs, scripts or userdata offline, and list every problem as file:line:column: message.\n"
        "Local includes are followed. Userdata may be a script, a #cloud-config or multipart, in gzip or base64.\n"
        "A CloudFormation template's userdata, hooks, timeouts and role are checked against each other.\n"
        "Exits 1 if any file has an error, else 0.",
        "web.yaml",
        "configs/*.yaml --var stage=prod",
        "userdata.mime",
        "stack.yaml --config web.yaml",
    )
    parser.add_argument(
        "files", metavar="FILE", nargs="+", help="a config, a script, userdata or a template; - for stdin"
    )
    parser.add_vars("a var that `run` will be given")
    parser.add_argument("--config", metavar="FILE", help="a local copy of the config that a template's userdata runs")
    return parser.parse_intermixed_args(arguments)


def validate(arguments: list[str]) -> int:
    options = parse_validate(arguments)
    config = _given_config(options.config)
    code = 0
    # A template cannot be compared with a config that is invalid, so the config's own problems are listed too.
    files = [options.config, *options.files] if options.config else options.files
    for file in dict.fromkeys(files):
        report = _check(file, dict(options.var), config)
        lines = [str(problem) for problem in report.problems]

        has_error = not all(problem.warning for problem in report.problems)
        if has_error:
            code = 1
        elif report.has_checked:
            lines.append(f"{file}: valid")
        else:
            lines.append(f"{file}: nothing was checked, as it has no userdata or {INIT} that can be read")
        say_masked("\n".join(lines), fd=STDOUT)
    return code


def _given_config(file: str | None) -> Document | None:
    if not file:
        return None
    if is_remote(file) or is_stream(file):
        raise AgentError("bad_usage", "--config takes a local file", "save the config as one first")
    try:
        return read_document(file, None, Deadline())
    except AgentError:
        # The config is one of the files that are checked, and that says why it cannot be read.
        return None


def _check(file: str, given_vars: Mapping[str, str], config: Document | None) -> _Report:
    if is_remote(file):
        return _Report([Problem(Position(public_url(file)), "validate works offline: download the file first")])

    loader = Loader(_local_include, given_vars)
    try:
        saved = read_source(file, None, Deadline())
        userdata = as_userdata(name_of(file), saved)
        if userdata:
            return _Report(_userdata_problems(userdata, given_vars))

        document = document_of(file, saved)
        template = read_template(document)
        if template:
            return _check_template(template, document, given_vars, config)

        plan = loader.load(document)
    except ConfigError as error:
        return _Report(loader.problems or error.problems)
    except AgentError as error:
        return _Report([Problem(Position(file), error.message)])
    return _Report([*first_line_problems(document, parse_call), *loader.problems, *cautions(plan)])


def _check_template(
    template: Template, document: Document, given_vars: Mapping[str, str], config: Document | None
) -> _Report:
    # These bring in botocore, which is slow to load, and only a template needs them.
    from agent.tools.wiring.checks import check_wiring
    from agent.tools.wiring.launch import Given

    given = Given(parse_call, salvage_options, given_vars, config)
    of_init = init_problems(template)
    wiring = check_wiring(template.top, document.text, given)
    problems = {*template.problems, *(of_init or []), *wiring.problems}
    return _Report(sorted(problems), has_checked=wiring.has_checked or of_init is not None)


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
