"""`policy`: prints the least IAM policy for a config."""

from __future__ import annotations

import argparse
import json
import os
import re
from typing import Callable

from agent.cli.arguments import Parser, assignment
from agent.cli.inputs import CONFIG_HELP, VARS_HELP, names_off_instance
from agent.cli.output import say, say_masked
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
    parser.add_argument(
        "config", metavar="CONFIG", nargs="?", help=f"{CONFIG_HELP}; none, for --after-cloud-init alone"
    )
    parser.add_argument(
        "--source",
        metavar="URL",
        type=_matching("s3://[^/]+/.+", "s3://BUCKET/KEY"),
        help="where instances read CONFIG",
    )
    parser.add_argument(
        "--evidence", metavar="URL", type=_matching("s3://[^/]+(/.*)?", "s3://BUCKET/PREFIX/"), help="as given to `run`"
    )
    parser.add_argument(
        "--region", type=_matching("[a-z]+(-[a-z]+)+-[0-9]+", "eu-west-1"), help="allow only this region"
    )
    parser.add_argument("--account", type=_matching("[0-9]{12}", "12 digits"), help="allow only this account")
    parser.add_argument(
        "--partition", type=_matching("aws(-[a-z]+)*", "aws-cn"), help="default: that of the region, else aws"
    )
    parser.add_repeated("--group", metavar="NAME", help="act only on this group; * and ? are wildcards")
    parser.add_repeated(
        "--group-tag",
        metavar="KEY=VALUE",
        type=assignment,
        help="act only on groups with this tag",
    )
    parser.add_repeated(
        "--spot-balancer",
        metavar="NAME",
        help="let a Spot instance leave this target group or classic load balancer; * and ? are wildcards",
    )
    parser.add_switch("--report-only", help="as given to `run`: leave out all that tells a listener or removes")
    parser.add_switch("--no-group", help="the instance is in no Auto Scaling group")
    parser.add_switch("--imds-tags", help="the launch template shows tags in IMDS, so leave out ec2:DescribeTags")
    parser.add_argument(
        "--other-stack", metavar="NAME", default="", help="allow signals to a stack that the instance is not part of"
    )
    parser.add_vars(VARS_HELP)
    return parser


def parse_policy(arguments: list[str]) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.no_group and (options.group or options.group_tag or options.spot_balancer):
        parser.error("--no-group does not go with --group, --group-tag or --spot-balancer")
    return options


def policy(arguments: list[str]) -> int:
    options = parse_policy(arguments)
    fleet = _fleet_of(options)
    if options.region:
        os.environ["AWS_REGION"] = options.region

    # An include has to be read as it is today. Any other name that a parameter makes must allow for tomorrow's.
    given = [*_facts_of(fleet), *options.var]
    exact_names = names_off_instance(given)
    loose_names = names_off_instance(given, reads_values=False)
    if options.config:
        config = read_config(options.config, exact_names)
    else:
        config = read_config("", exact_names, lambda _: NO_CONFIG)
    loose_names.scope.declared = exact_names.scope.declared
    loose_names.scope.aws = exact_names.scope.aws

    result = Policy(config, loose_names, fleet)
    say(json.dumps(result.document, indent=2))
    for note in result.notes:
        say_masked(f"note: {note}")

    distinct_gaps = dict.fromkeys(str(gap) for gap in result.gaps)
    for gap in distinct_gaps:
        say_masked(f"error: not covered: {gap}")
    return 1 if result.gaps else 0


def _fleet_of(options: argparse.Namespace) -> Fleet:
    return Fleet(
        partition=options.partition or partition_of(options.region or os.environ.get("AWS_REGION", "")),
        region=options.region or "*",
        account=options.account or "*",
        groups=tuple(options.group),
        group_tags=tuple(options.group_tag),
        spot_balancers=tuple(options.spot_balancer),
        in_group=not options.no_group,
        tags_in_imds=options.imds_tags,
        other_stack=options.other_stack,
        source=options.source or "",
        evidence=options.evidence or "",
        report_only=options.report_only,
    )


def _facts_of(fleet: Fleet) -> list[tuple[str, str]]:
    """Return what the flags have settled about the instance, as --var would give it."""
    facts = {"instance.region": fleet.region, "instance.account": fleet.account, "instance.partition": fleet.partition}
    return [(name, value) for name, value in facts.items() if value not in ("", "*")]


def _matching(pattern: str, example: str) -> Callable[[str], str]:
    """Return an argument type for text that matches the pattern."""

    def checked(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"write it as {example}")
        return text

    return checked
