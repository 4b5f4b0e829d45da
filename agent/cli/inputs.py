"""`fingerprint`, and how a command that runs off the instance finds a config's inputs."""

from __future__ import annotations

import argparse
from collections.abc import Iterable

from agent.aws.connection import Aws
from agent.cli.arguments import Parser
from agent.cli.output import say, say_masked
from agent.config.expressions import FIELDS
from agent.config.scope import Scope
from agent.deadline import Deadline
from agent.errors import AgentError, Stopped, suggestion
from agent.inputs.configs import read_config
from agent.inputs.names import Names
from agent.inputs.snapshot import take_snapshot
from agent.inputs.survey import ABSENT, Survey

CONFIG_HELP = "a path, -, s3:// or https://"
VARS_HELP = (
    "a var that `run` will be given or that a step captures; or what only an instance knows, "
    "as host.arch, instance.region, tag.KEY or imds.PATH"
)
_AWS_SECONDS = 120


def aws_deadline() -> Deadline:
    why = Stopped("timeout", "AWS did not answer within 2m", "check the network, and try again")
    return Deadline(_AWS_SECONDS, why)


def names_off_instance(given: Iterable[tuple[str, str]], *, reads_values: bool = True) -> Names:
    """Take the values of --var. A name with a dot is a fact about the instance, and any other is a var."""
    values = dict(given)
    facts = {name: value for name, value in values.items() if "." in name}
    variables = {name: value for name, value in values.items() if "." not in name}

    known = fact_names()
    for name in facts:
        if name not in known and not name.startswith(("tag.", "imds.")):
            hint = suggestion(name, known) or "write a var without `vars.`, a tag as tag.KEY and a path as imds.PATH"
            raise AgentError("bad_usage", f"--var: there is no {name}", hint)

    scope = Scope(Aws(None, on_instance=False), variables, aws_deadline())
    return Names(scope, facts, reads_values=reads_values)


def fact_names() -> list[str]:
    """Return names such as host.arch and instance.region."""
    names = []
    for namespace, fields in FIELDS.items():
        names += [f"{namespace}.{field}" for field in fields]
    return names


def parse_fingerprint(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "fingerprint",
        "Print one digest of a config's meaning and of the version of all that it pulls in.\n"
        "It uses your own AWS credentials. Exits 1, with no digest, if anything would be left out.",
        "s3://acme-boot/web/9f2c41d7.yaml",
        "web.yaml --var tag.Stage=prod --var host.arch=arm64 --list",
    )
    parser.add_argument("config", metavar="CONFIG", help=CONFIG_HELP)
    parser.add_vars(VARS_HELP)
    parser.add_switch("--list", help="also list each input and its version, on stderr")
    return parser.parse_args(arguments)


def fingerprint(arguments: list[str]) -> int:
    options = parse_fingerprint(arguments)
    names = names_off_instance(options.var)
    config = read_config(options.config, names)
    survey = Survey(config, names)
    snapshot = take_snapshot(config, survey, names.scope)

    for key, version in snapshot.versions.items():
        if options.list:
            say_masked(f"{key}  {version or 'unknown'}")
        if version == ABSENT:
            _note_absent_input(key, survey)

    if snapshot.gaps:
        for gap in snapshot.gaps:
            say_masked(f"error: {gap}")
        say_masked("no digest is printed, as it would leave an input out")
        return 1

    if survey.instance_values:
        values = ", ".join(sorted(survey.instance_values))
        say_masked(f"note: these belong to each instance, so their values are not in the digest: {values}")
    say(snapshot.fingerprint)
    return 0


def _note_absent_input(key: str, survey: Survey) -> None:
    is_optional = any(item.optional for item in survey.inputs if item.key == key)
    why = "does not exist, or is hidden from you" if is_optional else "does not exist"
    say_masked(f"note: {key} {why}, so it counts as absent")
