"""`fingerprint` and `drift`."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterable

from agent.aws.connection import Aws
from agent.cli.arguments import Parser, require_root
from agent.cli.output import say, tell
from agent.config.expressions import FIELDS
from agent.config.scope import Scope
from agent.deadline import Deadline
from agent.errors import AgentError, Stopped, explain, suggestion
from agent.host.layout import Layout
from agent.inputs.configs import read_config
from agent.inputs.names import Names
from agent.inputs.snapshot import take_snapshot
from agent.inputs.survey import ABSENT, Survey
from agent.redaction import SECRETS
from agent.state.request import restore_environment
from agent.tools.applied import last_applied
from agent.tools.drift import Drift

CONFIG_HELP = "a path, -, s3:// or https://"
VARS_HELP = (
    "a var that `run` will be given or that a step captures; or what only an instance knows, "
    "as host.arch, instance.region, tag.KEY or imds.PATH"
)


def patience() -> Deadline:
    return Deadline(120, Stopped("timeout", "AWS did not answer within 2m", "check the network, and try again"))


def names_off_instance(given: Iterable[tuple[str, str]], *, reads_values: bool = True) -> Names:
    values = dict(given)
    facts = {name: value for name, value in values.items() if "." in name}
    known = [f"{namespace}.{field}" for namespace, fields in FIELDS.items() for field in fields]
    for name in facts:
        if name not in known and not name.startswith(("tag.", "imds.")):
            advice = suggestion(name, known) or "write a var without `vars.`, a tag as tag.KEY and a path as imds.PATH"
            raise AgentError("bad_usage", f"--var: there is no {name}", advice)
    scope = Scope(Aws(None, on_instance=False), {k: v for k, v in values.items() if k not in facts}, patience())
    return Names(scope, facts, reads_values=reads_values)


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
    parser.add_argument("--list", action="store_true", help="also list each input and its version, on stderr")
    return parser.parse_args(arguments)


def fingerprint(arguments: list[str]) -> int:
    options = parse_fingerprint(arguments)
    names = names_off_instance(options.var)
    config = read_config(options.config, names)
    survey = Survey(config, names)
    snapshot = take_snapshot(config, survey, names.scope)
    for key, version in snapshot.versions.items():
        if options.list:
            tell(f"{key}  {version or 'unknown'}")
        if version == ABSENT:
            optional = any(item.optional for item in survey.inputs if item.key == key)
            why = "does not exist, or is hidden from you" if optional else "does not exist"
            tell(f"note: {key} {why}, so it counts as absent")
    for gap in snapshot.gaps:
        tell(f"error: {gap}")
    if snapshot.gaps:
        tell("no digest is printed, as it would leave an input out")
        return 1
    if survey.instance_values:
        values = ", ".join(sorted(survey.instance_values))
        tell(f"note: these belong to each instance, so their values are not in the digest: {values}")
    say(snapshot.fingerprint)
    return 0


def parse_drift(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "drift",
        "Name each input that has changed since this instance applied its config. It changes nothing.\n"
        "Exits 0 the same, 1 drifted, 2 cannot tell.",
        "",
        "--json",
    )
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")
    return parser.parse_args(arguments)


def drift(arguments: list[str]) -> int:
    options = parse_drift(arguments)
    layout, applied_fingerprint, changes = Layout(), "", []
    try:
        require_root(layout, "drift")
        applied = last_applied(layout)
        applied_fingerprint = applied.snapshot.fingerprint
        restore_environment(applied.request)
        found = Drift(applied, patience())
        changes, unknown = found.changes, found.unknown
    except Exception as error:  # any other way out would exit 1, which says "drifted"
        cause = explain(error, "os_error")
        unknown = ["; ".join(filter(None, (cause.message, cause.hint)))]
    code, state = (1, "drifted") if changes else (2, "unknown") if unknown else (0, "same")
    if options.json:
        answer = {
            "state": state,
            "changes": [{key: SECRETS.mask(text) for key, text in change._asdict().items()} for change in changes],
            "unknown": [SECRETS.mask(reason) for reason in unknown],
        }
        say(json.dumps({**answer, "fingerprint": applied_fingerprint or None}, indent=2))
        return code
    for change in changes:
        tell(f"{change.change:9}{change.input}: {change.detail}", fd=1)
    for reason in unknown:
        tell(f"cannot tell: {reason}", fd=1)
    if not code:
        say(f"no drift: this instance matches {applied_fingerprint or 'its inputs'}")
    return code
