"""`rehearse`."""

from __future__ import annotations

import argparse
import json
import os
import re
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Callable

from agent.aws.s3_names import Object, is_prefix
from agent.cli.arguments import Parser, assignment, positive_duration
from agent.cli.output import say
from agent.cli.parsers import parse_call
from agent.config.sources import name_of, read_source
from agent.config.text import LARGEST_CONFIG
from agent.deadline import Deadline
from agent.errors import AgentError, Stopped, suggestion
from agent.host.facts import typed_fact
from agent.redaction import SECRETS
from agent.state.store import all_records
from agent.terminal import printable, wants_colour
from agent.tools.preflight.calls import LINE_FLAG
from agent.tools.preflight.checks import Preflight
from agent.tools.preflight.forms import as_userdata
from agent.tools.rehearsal.launch import Launch
from agent.tools.rehearsal.lives import LIVES, POOLS, Director, check_order
from agent.tools.rehearsal.narrator import Narrator
from agent.tools.rehearsal.report import report, report_as_json
from agent.tools.rehearsal.sandbox import Sandbox
from agent.tools.rehearsal.userdata import RehearsedUserdata
from agent.tools.rehearsal.world import Supplies, World
from agent.tools.simulator import FAULTS, SimulatedAws
from agent.tools.simulator.policy import statements_in

_SCRIPT_FAILS = "script-fails"
_FAULTS = {
    **{name: scenario.description for name, scenario in FAULTS.items()},
    _SCRIPT_FAILS: "The userdata's last script fails",
}


def _parser() -> Parser:
    parser = Parser(
        "rehearse",
        "Boot a config or userdata against a simulated AWS on loopback, and print what each listener heard.\n"
        "Steps are shown, not run, unless --execute. Flags after -- go to `run`. Exits as `run` does.",
        "web.yaml",
        "web.yaml --s3 ./buckets --tag Stage=prod --fault s3-reset",
        "web.yaml --life warm-pool --life scale-in",
        "web.yaml -- --stack web --resource Group",
        "userdata.mime --fault script-fails",
    )
    parser.epilog = f"faults:\n{_table(_FAULTS)}\n\nlives:\n{_table(LIVES)}\n\n{parser.epilog}"
    add = parser.add_argument

    def repeated(flag: str, metavar: str, type: Callable[[str], object], help: str) -> None:
        add(flag, metavar=metavar, type=type, action="append", default=[], help=help)

    add(
        "config",
        metavar="CONFIG",
        nargs="?",
        help="as for `run`, with s3:// simulated; or userdata that calls `run --after-cloud-init`",
    )
    add(
        "--metadata", metavar="FILE", type=_json_file, help="a resource's Metadata, as JSON; alone, it means run --init"
    )
    add("--execute", action="store_true", help="really run the steps, on this machine, as you")
    add("--strict", action="store_true", help="fail on what no flag supplies, as --execute does")
    repeated("--fault", "NAME", _one_of(_FAULTS, "fault"), "make something go wrong; may be repeated")
    repeated("--life", "NAME", _one_of(LIVES, "life"), "go on after the launch; several are played in order")
    add("--s3", metavar="DIR", type=_folder, help="a folder that holds a folder for each bucket")
    repeated(
        "--object",
        "s3://B/K=FILE",
        _objects,
        "an object, or with ?versionId=ID one version; or a prefix, from a folder",
    )
    repeated("--tag", "KEY=VALUE", assignment, "a tag of the instance")
    repeated("--imds", "PATH=VALUE", assignment, "an item below meta-data/")
    repeated("--parameter", "NAME=VALUE", assignment, "an SSM parameter")
    repeated("--secure-parameter", "NAME=VALUE", assignment, "an SSM SecureString")
    repeated("--secret", "NAME=VALUE", assignment, "a secret in Secrets Manager")
    repeated("--reply", "CALL=JSON", _reply, "for an aws step, or attach.volume and the like; or CALL=FILE")
    repeated("--policy", "FILE", _policy, "an IAM policy of the role's, to enforce; may be repeated")
    add("--json", action="store_true", help="print only the outcome, as JSON")
    add("--keep-evidence", metavar="DIR", type=Path, help="save what the boot uploads there, for `fleet DIR`")
    parser.add_vars("set vars.KEY; or host.os, instance.zone, tag.Stage and the like")
    add("--deadline", metavar="D", type=positive_duration, help="for the whole run, over the config's own")
    return parser


def rehearse(arguments: list[str]) -> int:
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    parser = _parser()
    options = parser.parse_args(arguments[:cut])
    if not options.config and options.metadata is None:
        parser.error("name a CONFIG, or give --metadata to rehearse `run --init`")
    check_order(options.life)
    run_arguments = arguments[cut + 1 :]
    run_arguments += [f"--var={key}={value}" for key, value in options.var if "." not in key]
    run_arguments += [f"--deadline={options.deadline:f}"] if options.deadline else []
    stdin = sys.stdin.buffer.read(LARGEST_CONFIG + 1) if options.config == "-" else b""
    userdata = _userdata(options, stdin)
    if _SCRIPT_FAILS in options.fault and not userdata:
        parser.error(f"--fault {_SCRIPT_FAILS} is for userdata that calls `run {LINE_FLAG}`")
    interruption, colour = _interruption(), wants_colour(1)
    with SimulatedAws(s3_folder=options.s3) as aws, Sandbox(aws.environment(), execute=options.execute) as sandbox:
        if options.keep_evidence:  # so that several rehearsals make a fleet
            aws.instance.id = f"i-0{os.urandom(8).hex()}"
        pool = POOLS.get(options.life[0]) if options.life else None
        world = World(aws, sandbox.layout, pool, has_later_life=bool(options.life))
        world.prepare(
            _supplies(options),
            [name for name in options.fault if name in FAULTS],
            executes=options.execute,
            stands_in=not (options.execute or options.strict),
        )
        _supply_versions(aws, options)
        if userdata:
            launch = userdata.launch(sandbox.layout, run_arguments)
        else:
            launch = Launch([[options.config or "--init", *run_arguments]], stdin)
        tell = (lambda _: True) if options.json else say
        narrator = Narrator(aws, sandbox.layout, tell, colour=colour)
        tell(f"Rehearsing against a simulated AWS. Steps are {'RUN on this machine' if options.execute else 'shown'}.")
        for name in options.fault:
            tell(f"Fault {name}: {_FAULTS[name]}.")
        try:
            code = Director(world, sandbox, narrator, interruption).play(launch, options.life)
        except Stopped as why:
            say(f"The rehearsal was stopped by {why.message}.", fd=2)
            return 128 + signal.Signals[why.message]
        if options.keep_evidence:
            world.save_evidence(options.keep_evidence)
        if options.json:
            say(report_as_json(world, sandbox.layout, launch, narrator.not_supplied, code))
        elif all_records(sandbox.layout):
            say(report(world, sandbox.layout, launch, narrator.not_supplied, colour=colour))
        else:  # no run began, so only the agent's own words can say why
            say(printable(sandbox.console.read_text(errors="replace")), fd=2, end="")
    if sandbox.survivors:
        say(f"warning: these processes could not be ended: {' '.join(map(str, sandbox.survivors))}", fd=2)
    return code


def _userdata(options: argparse.Namespace, stdin: bytes) -> RehearsedUserdata | None:
    """None for what `run` itself takes: a config, or a script without the line."""
    is_file = os.path.isfile(options.config or "")  # A pipe can be read only once, and that is left to `run`.
    saved = read_source(options.config, None, Deadline()) if is_file else stdin
    found = as_userdata(name_of(options.config), saved) if saved else None
    if not found:
        return None
    preflight = Preflight(found, parse_call)
    if found.script and not any(call.is_line for call in preflight.calls):
        return None
    if options.execute:
        hint = "leave out --execute, or rehearse the config alone"
        raise AgentError("bad_usage", "a rehearsal never runs userdata, which could do anything to this machine", hint)
    for problem in preflight.problems([key for key, _ in options.var]):
        say(printable(SECRETS.mask(str(problem))), fd=2)
    return RehearsedUserdata(preflight, parse_call, fails=_SCRIPT_FAILS in options.fault, is_strict=options.strict)


def _interruption() -> Deadline:
    """A signal only asks, so that a second Ctrl-C cannot cut the cleaning up short."""
    deadline = Deadline()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # nohup
            signal.signal(number, lambda got, _: deadline.cancel(Stopped("terminated", signal.Signals(got).name)))
    return deadline


def _supplies(options: argparse.Namespace) -> Supplies:
    facts = _facts(options.var)
    tags, items = ({k[len(start) :]: v for k, v in facts.items() if k.startswith(start)} for start in ("tag.", "imds."))
    return Supplies(
        folder=options.s3,
        objects={source.location: path for source, path in _all_objects(options)},
        tags={**tags, **dict(options.tag)},
        imds={re.sub("^/*(latest/)?(meta-data/)?", "", path): value for path, value in [*items.items(), *options.imds]},
        parameters=dict(options.parameter),
        secure_parameters=dict(options.secure_parameter),
        secrets=_secrets(options.secret),
        metadata=options.metadata,
        facts=facts,
        replies=dict(options.reply),
        statements=[one for statements in options.policy for one in statements] if options.policy else None,
    )


def _facts(given: Sequence[tuple[str, str]]) -> dict[str, str]:
    from agent.config.expressions import FIELDS

    known = [f"{namespace}.{field}" for namespace, fields in FIELDS.items() for field in fields]
    facts = {key: value for key, value in given if "." in key}
    for key, value in facts.items():
        if key not in known and not key.startswith(("tag.", "imds.")):
            raise AgentError("bad_usage", f"--var: there is no {key}", suggestion(key, known))
        try:
            typed_fact(key.partition(".")[2] if key in known else "", value)
        except ValueError:
            raise AgentError("bad_usage", f"--var: {key} must be a whole number") from None
    return facts


def _secrets(given: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Each key that is missing suggests a flag of its own, so those of one secret add up."""
    secrets: dict[str, str] = {}
    for name, text in given:
        try:
            secrets[name] = json.dumps({**json.loads(secrets[name]), **json.loads(text)})
        except (KeyError, ValueError, TypeError):
            secrets[name] = text
    return secrets


def _reply(text: str) -> tuple[str, object]:
    name, value = assignment(text)
    if not re.fullmatch(r"attach\.(volume|address|interface)", name):
        from agent.aws.operations import find

        try:
            name = str(find(name))
        except AgentError as error:
            raise argparse.ArgumentTypeError(error.message) from None
    try:
        reply = json.loads(value) if value.lstrip().startswith("{") else _json_file(os.path.expanduser(value))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"the reply is not JSON: {error}") from None
    if not isinstance(reply, dict):
        raise argparse.ArgumentTypeError("the reply must be a JSON object, as the CLI prints with no --query")
    return name, reply


def _policy(path: str) -> list[object]:
    try:
        return statements_in(_json_file(path))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{path}: {error}") from None


def _all_objects(options: argparse.Namespace) -> list[tuple[Object, Path]]:
    """Those that name no version come last, so that they are the newest."""
    given = [item for objects in options.object for item in objects.items()]
    return sorted(given, key=lambda item: item[0].version_id is None)


def _supply_versions(aws: SimulatedAws, options: argparse.Namespace) -> None:
    """An id changes with each upload, so one that no flag names gets the key's newest content."""
    aws.s3.newest_stands_in = True
    for source, path in _all_objects(options):
        if source.version_id:
            aws.s3.put_older(source.bucket, source.key, source.version_id, path.read_bytes())


def _table(descriptions: Mapping[str, str]) -> str:
    return "\n".join(f"  {name:22}{description}" for name, description in descriptions.items())


def _one_of(descriptions: Mapping[str, str], noun: str) -> Callable[[str], str]:
    def parse(name: str) -> str:
        if name not in descriptions:
            hint = f"{suggestion(name, list(descriptions))} choose from:\n{_table(descriptions)}"
            raise AgentError("bad_usage", f'there is no {noun} "{name}"', hint.lstrip())
        return name

    return parse


def _folder(text: str) -> Path:
    if not os.path.isdir(text):
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text)


def _json_file(path: str) -> object:
    try:
        return json.loads(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path} as JSON: {getattr(error, 'strerror', error)}") from None


def _objects(text: str) -> dict[Object, Path]:
    """Split at the last =, as keys often hold one."""
    url, _, name = text.rpartition("=")
    source, path = Object.parse(url), Path(os.path.expanduser(name))
    if not (re.match("s3://[^/]+/", url) and name):
        raise argparse.ArgumentTypeError("write it as s3://BUCKET/KEY=FILE")
    if is_prefix(url):
        files = filter(Path.is_file, _folder(str(path)).rglob("*"))
        return {source._replace(key=f"{source.key}{file.relative_to(path)}"): file for file in files}
    if problem := source.problem():
        raise argparse.ArgumentTypeError(f"{url} {problem}")
    if path.is_dir() or not os.access(path, os.R_OK):
        raise argparse.ArgumentTypeError(f"{name} is not a readable file; for a folder, end the key with /")
    return {source: path}
