"""The command line of `rehearse`, and the simulated world that its flags describe."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Callable

from agent.aws.operations import find
from agent.aws.s3_names import Object, is_prefix
from agent.cli.arguments import Parser, assignment, positive_duration
from agent.cli.inputs import fact_names
from agent.errors import AgentError, suggestion
from agent.host.facts import typed_fact
from agent.tools.rehearsal.lives import LIVES
from agent.tools.rehearsal.world import Supplies
from agent.tools.simulator import FAULTS
from agent.tools.simulator.policy import statements_in

SCRIPT_FAILS = "script-fails"
TARGET_UNHEALTHY = "target-unhealthy"
FAULT_DESCRIPTIONS = {
    **{name: scenario.description for name, scenario in FAULTS.items()},
    SCRIPT_FAILS: "The userdata's last script fails",
    TARGET_UNHEALTHY: "A load balancer calls the instance unhealthy, and the group then ends it",
}


def rehearse_parser() -> Parser:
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
    parser.epilog = f"faults:\n{_table(FAULT_DESCRIPTIONS)}\n\nlives:\n{_table(LIVES)}\n\n{parser.epilog}"

    parser.add_argument(
        "config",
        metavar="CONFIG",
        nargs="?",
        help="as for `run`, with s3:// simulated; or userdata that calls `run --after-cloud-init`",
    )
    parser.add_argument(
        "--metadata", metavar="FILE", type=_json_file, help="a resource's Metadata, as JSON; alone, it means run --init"
    )
    parser.add_switch("--execute", help="really run the steps, on this machine, as you")
    parser.add_switch("--strict", help="fail on what no flag supplies, as --execute does")
    parser.add_repeated(
        "--fault",
        metavar="NAME",
        type=_one_of(FAULT_DESCRIPTIONS, "fault"),
        help="make something go wrong; may be repeated",
    )
    parser.add_repeated(
        "--life",
        metavar="NAME",
        type=_one_of(LIVES, "life"),
        help="go on after the launch; several are played in order",
    )
    parser.add_switch("--load-balancer", help="put the group behind a load balancer, with another instance serving")
    parser.add_argument("--s3", metavar="DIR", type=_folder, help="a folder that holds a folder for each bucket")
    parser.add_repeated(
        "--object",
        metavar="s3://B/K=FILE",
        type=_objects,
        help="an object, or with ?versionId=ID one version; or a prefix, from a folder",
    )
    parser.add_repeated("--tag", metavar="KEY=VALUE", type=assignment, help="a tag of the instance")
    parser.add_repeated("--imds", metavar="PATH=VALUE", type=assignment, help="an item below meta-data/")
    parser.add_repeated("--parameter", metavar="NAME=VALUE", type=assignment, help="an SSM parameter")
    parser.add_repeated("--secure-parameter", metavar="NAME=VALUE", type=assignment, help="an SSM SecureString")
    parser.add_repeated("--secret", metavar="NAME=VALUE", type=assignment, help="a secret in Secrets Manager")
    parser.add_repeated(
        "--reply", metavar="CALL=JSON", type=_reply, help="for an aws step, or attach.volume and the like; or CALL=FILE"
    )
    parser.add_repeated(
        "--policy", metavar="FILE", type=_policy, help="an IAM policy of the role's, to enforce; may be repeated"
    )
    parser.add_switch("--report-only", help="as for `run`")
    parser.add_switch("--json", help="print only the outcome, as JSON")
    parser.add_argument(
        "--keep-evidence", metavar="DIR", type=Path, help="save what the boot uploads there, for `fleet DIR`"
    )
    parser.add_vars("set vars.KEY; or host.os, instance.zone, tag.Stage and the like")
    parser.add_argument(
        "--deadline", metavar="D", type=positive_duration, help="for the whole run, over the config's own"
    )
    return parser


def supplies_of(options: argparse.Namespace) -> Supplies:
    facts = _facts(options.var)

    tags = _with_prefix_removed(facts, "tag.")
    tags.update(options.tag)

    imds_items = [*_with_prefix_removed(facts, "imds.").items(), *options.imds]
    imds = {_below_meta_data(path): value for path, value in imds_items}

    # With no policy at all, none is enforced.
    statements = None
    if options.policy:
        statements = list(itertools.chain.from_iterable(options.policy))

    return Supplies(
        folder=options.s3,
        objects={source.location: path for source, path in all_objects(options)},
        tags=tags,
        imds=imds,
        parameters=dict(options.parameter),
        secure_parameters=dict(options.secure_parameter),
        secrets=_secrets(options.secret),
        metadata=options.metadata,
        facts=facts,
        replies=dict(options.reply),
        statements=statements,
    )


def all_objects(options: argparse.Namespace) -> list[tuple[Object, Path]]:
    """Return what --object gave. Those that name no version come last, so that they are the newest."""
    versions = []
    newest = []
    for objects in options.object:
        for source, path in objects.items():
            if source.version_id is None:
                newest.append((source, path))
            else:
                versions.append((source, path))
    return versions + newest


def _with_prefix_removed(facts: Mapping[str, str], prefix: str) -> dict[str, str]:
    return {name.removeprefix(prefix): value for name, value in facts.items() if name.startswith(prefix)}


def _below_meta_data(path: str) -> str:
    return path.lstrip("/").removeprefix("latest/").removeprefix("meta-data/")


def _facts(given: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Return the values of --var whose names have a dot, once they are checked."""
    known = fact_names()
    facts = {name: value for name, value in given if "." in name}
    for name, value in facts.items():
        if name in known:
            _check_fact_type(name, value)
        elif not name.startswith(("tag.", "imds.")):
            raise AgentError("bad_usage", f"--var: there is no {name}", suggestion(name, known))
    return facts


def _check_fact_type(name: str, value: str) -> None:
    _namespace, _, field = name.partition(".")
    try:
        typed_fact(field, value)
    except ValueError:
        raise AgentError("bad_usage", f"--var: {name} must be a whole number") from None


def _secrets(given: Sequence[tuple[str, str]]) -> dict[str, str]:
    """A rehearsal suggests a flag for each key that a secret lacks, so the flags of one secret add up."""
    secrets: dict[str, str] = {}
    for name, text in given:
        if name in secrets:
            secrets[name] = _merged_json(secrets[name], text)
        else:
            secrets[name] = text
    return secrets


def _merged_json(earlier: str, later: str) -> str:
    """Unless both are JSON objects, the later text replaces the earlier."""
    try:
        return json.dumps({**json.loads(earlier), **json.loads(later)})
    except (ValueError, TypeError):
        return later


def _reply(text: str) -> tuple[str, object]:
    name, value = assignment(text)
    call = _call_named(name)

    if value.lstrip().startswith("{"):
        try:
            reply = json.loads(value)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"the reply is not JSON: {error}") from None
    else:
        reply = _json_file(os.path.expanduser(value))

    if not isinstance(reply, dict):
        raise argparse.ArgumentTypeError("the reply must be a JSON object, as the CLI prints with no --query")
    return call, reply


def _call_named(name: str) -> str:
    if name in ("attach.volume", "attach.address", "attach.interface"):
        return name
    try:
        return str(find(name))
    except AgentError as error:
        raise argparse.ArgumentTypeError(error.message) from None


def _policy(path: str) -> list[object]:
    try:
        return statements_in(_json_file(path))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{path}: {error}") from None


def _table(descriptions: Mapping[str, str]) -> str:
    return "\n".join(f"  {name:22}{description}" for name, description in descriptions.items())


def _one_of(descriptions: Mapping[str, str], noun: str) -> Callable[[str], str]:
    """Return an argument type for one of those names."""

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
        why = error.strerror if isinstance(error, OSError) else error
        raise argparse.ArgumentTypeError(f"cannot read {path} as JSON: {why}") from None


def _objects(text: str) -> dict[Object, Path]:
    # The split is at the last =, as keys often hold one.
    url, _, name = text.rpartition("=")
    source = Object.parse(url)
    path = Path(os.path.expanduser(name))
    if not name or not re.match("s3://[^/]+/", url):
        raise argparse.ArgumentTypeError("write it as s3://BUCKET/KEY=FILE")
    if is_prefix(url):
        return _objects_below(source, _folder(str(path)))

    problem = source.problem()
    if problem:
        raise argparse.ArgumentTypeError(f"{url} {problem}")
    if path.is_dir() or not os.access(path, os.R_OK):
        raise argparse.ArgumentTypeError(f"{name} is not a readable file; for a folder, end the key with /")
    return {source: path}


def _objects_below(prefix: Object, folder: Path) -> dict[Object, Path]:
    objects = {}
    for path in folder.rglob("*"):
        if path.is_file():
            key = f"{prefix.key}{path.relative_to(folder)}"
            objects[prefix._replace(key=key)] = path
    return objects
