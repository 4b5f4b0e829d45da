"""`policy`."""

from __future__ import annotations

import argparse
import json
import os
import re
from typing import Callable

from agent.cli.arguments import Parser, assignment
from agent.cli.inputs import CONFIG_HELP, VARS_HELP, names_off_instance
from agent.cli.output import say, tell
from agent.config.loader import NO_CONFIG
from agent.inputs.configs import read_config
from agent.tools.policy import Fleet, Policy, partition_of


def _parser() -> Parser:
    parser = Parser(
        "policy",
        "Print the least IAM policy for the role of an instance that runs a config. Notes go to stderr.\n"
        "Only remote configs, includes and templates are read from AWS. Exits 1 if the policy is incomplete.",
        "web.yaml --source 's3://acme-boot/web.yaml?versionId=ID' > policy.json",
        "s3://acme-boot/web/9f2c41d7.yaml --region eu-west-1 --account 111122223333 --group 'web-*'",
        "web.yaml --group-tag aws:cloudformation:stack-name=web --var tag.Stage=prod",
    )
    add = parser.add_argument
    add("config", metavar="CONFIG", nargs="?", help=f"{CONFIG_HELP}; none, for --after-cloud-init alone")
    add("--source", metavar="URL", type=_like("s3://[^/]+/.+", "s3://BUCKET/KEY"), help="where instances read CONFIG")
    add("--evidence", metavar="URL", type=_like("s3://[^/]+(/.*)?", "s3://BUCKET/PREFIX/"), help="as given to `run`")
    add("--region", type=_like("[a-z]+(-[a-z]+)+-[0-9]+", "eu-west-1"), help="allow only this region")
    add("--account", type=_like("[0-9]{12}", "12 digits"), help="allow only this account")
    add("--partition", type=_like("aws(-[a-z]+)*", "aws-cn"), help="default: that of the region, else aws")
    add("--group", metavar="NAME", action="append", default=[], help="act only on this group; * and ? are wildcards")
    add(
        "--group-tag",
        metavar="KEY=VALUE",
        type=assignment,
        action="append",
        default=[],
        help="act only on groups with this tag",
    )
    add("--no-group", action="store_true", help="the instance is in no Auto Scaling group")
    add(
        "--imds-tags", action="store_true", help="the launch template shows tags in IMDS, so leave out ec2:DescribeTags"
    )
    add("--other-stack", metavar="NAME", default="", help="allow signals to a stack that the instance is not part of")
    parser.add_vars(VARS_HELP)
    return parser


def parse_policy(arguments: list[str]) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.no_group and (options.group or options.group_tag):
        parser.error("--no-group does not go with --group or --group-tag")
    return options


def policy(arguments: list[str]) -> int:
    options = parse_policy(arguments)
    fleet = Fleet(
        partition=options.partition or partition_of(options.region or os.environ.get("AWS_REGION", "")),
        region=options.region or "*",
        account=options.account or "*",
        groups=tuple(options.group),
        group_tags=tuple(options.group_tag),
        in_group=not options.no_group,
        tags_in_imds=options.imds_tags,
        other_stack=options.other_stack,
        source=options.source or "",
        evidence=options.evidence or "",
    )
    if options.region:
        os.environ["AWS_REGION"] = options.region
    facts = [(f"instance.{key}", value) for key in ("region", "account", "partition") if (value := getattr(fleet, key))]
    given = [*(fact for fact in facts if fact[1] != "*"), *options.var]
    # An include has to be read as it is today. Any other name that a parameter makes must allow for tomorrow's.
    exact, loose = names_off_instance(given), names_off_instance(given, reads_values=False)
    config = read_config(options.config, exact) if options.config else read_config("", exact, lambda _: NO_CONFIG)
    loose.scope.declared, loose.scope.aws = exact.scope.declared, exact.scope.aws
    made = Policy(config, loose, fleet)
    say(json.dumps(made.document, indent=2))
    for note in made.notes:
        tell(f"note: {note}")
    for gap in dict.fromkeys(map(str, made.gaps)):
        tell(f"error: not covered: {gap}")
    return int(bool(made.gaps))


def _like(pattern: str, example: str) -> Callable[[str], str]:
    def checked(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"write it as {example}")
        return text

    return checked
