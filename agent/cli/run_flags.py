"""The command line of `run`, and what can be saved of a bad one."""

from __future__ import annotations

import argparse
import contextlib
import os
import re

from agent.cli.arguments import Parser, positive_duration
from agent.cli.verdict_flags import REPORT_ONLY, add_verdict_flags
from agent.errors import AgentError, suggestion

# A word processor turns two hyphens into a dash.
_DASHES = "-\N{EN DASH}\N{EM DASH}"


def _parser() -> Parser:
    parser = Parser(
        "run",
        "Run a config's steps or a script once, store the verdict, and send it to every listener.\n"
        "Exits 0 succeeded, 1 failed, 2 bad usage, 5 succeeded but a waiting listener has not been told yet.",
        "",
        "--after-cloud-init",
        "--after-cloud-init --ready ecs.service",
        "--after-cloud-init --report-only --evidence s3://acme-logs/boot/",
        "old-userdata.sh",
        "s3://acme-boot/web/9f2c41d7.yaml --var stage=prod",
        "web.yaml --stack web --resource Group",
        "--init --init-resource LaunchTemplate --configsets install,start",
        "--again --from migrate",
    )
    parser.add_argument(
        "config",
        metavar="CONFIG",
        nargs="?",
        default="",
        help="or a script with a #! line: a path, -, s3:// or https://; #sha256=HEX pins it "
        "(default: /etc/bootstrap-agent/config.yaml)",
    )
    parser.add_argument(
        "--stack", type=_name, default="", help="the CloudFormation stack to signal (default: from the tags)"
    )
    parser.add_argument("--resource", type=_name, default="", help="the logical id to signal (default: from the tags)")
    parser.add_argument(
        "--wait-handle",
        metavar="URL",
        type=_wait_handle,
        default="",
        help="a wait condition handle to signal",
    )
    parser.add_repeated(
        "--lifecycle-hook",
        metavar="NAME",
        type=_name,
        help="a launch hook to answer, or a glob",
    )
    parser.add_argument(
        "--deadline",
        metavar="D",
        type=positive_duration,
        help="for the whole run, over the config's own (default: 30m)",
    )
    parser.add_vars()
    parser.add_switch(
        "--detach",
        help="hand the run to a unit of its own, and exit 0 once that has started",
    )
    parser.add_switch(
        "--after-cloud-init",
        help="detach, and fail unless all of cloud-init ends well; the config's steps follow, if there is one",
    )
    add_verdict_flags(parser)
    parser.add_switch(
        "--again",
        help="run the steps again by hand; signals nothing, and leaves the verdict",
    )
    which_steps = parser.add_mutually_exclusive_group()
    which_steps.add_argument(
        "--from", dest="start", metavar="STEP", default="", help="with --again: begin at this step"
    )
    which_steps.add_argument(
        "--only", metavar="STEP", action="append", default=[], help="with --again: run this step; may be repeated"
    )
    parser.add_switch("--init", help="in place of a config, run the resource's AWS::CloudFormation::Init")
    parser.add_argument(
        "--init-resource",
        metavar="ID",
        type=_name,
        default="",
        help="the logical id that has the metadata (default: the one that is signalled)",
    )
    parser.add_argument(
        "--configsets", metavar="A,B", default="", help="the config sets for --init to run (default: default)"
    )
    return parser


def parse_run(arguments: list[str]) -> argparse.Namespace:
    parser = _parser()
    if "--no-report-only" in arguments:  # The parser would suggest --report-only, which is the opposite.
        parser.error(f"argument --no-report-only: it is a flag of `install`; for `run`, just leave out {REPORT_ONLY}")
    options = parser.parse_args(arguments)

    if _is_meant_as_report_only(options.config):
        parser.error(f"argument {REPORT_ONLY}: write it with two hyphens, not as {options.config}")
    if options.init and options.config:
        parser.error("--init takes no CONFIG, as its steps are the stack's metadata; a config's step can call cfn-init")
    if (options.start or options.only) and not options.again:
        parser.error("--from and --only go with --again")
    if options.after_cloud_init and options.again:
        parser.error("--after-cloud-init cannot go with --again, as cloud-init never runs userdata twice")
    if options.again and (options.ready or options.ignore or options.on_failure):
        parser.error("--ready, --ignore and --on-failure are for the launch, and cannot go with --again")
    if options.again and options.report_only:
        parser.error(f"{REPORT_ONLY} is for the launch, and --again signals nothing anyway")
    if not options.init and (options.init_resource or options.configsets):
        parser.error("--init-resource and --configsets go with --init")
    return options


def salvage_options(arguments: list[str]) -> argparse.Namespace:
    """Return what can be understood of a bad command line, so that the listeners that it names still hear."""
    parser = _parser()
    options = parser.parse_args([])
    positionals = []

    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if argument == "-" or not argument.startswith("-"):
            positionals.append(argument)
            continue
        if argument in ("-h", "--help"):
            continue

        # Each flag is parsed by itself, so that a bad one costs no other.
        flag = [argument]
        has_value = bool(remaining) and not remaining[0].startswith("--")
        if has_value and parser.takes_value(argument):
            flag.append(remaining.pop(0))
        with contextlib.suppress(AgentError):
            parser.parse_args(flag, options)

    options.config = _likely_config(positionals)
    options.detach = False
    # Whoever mistyped this flag wanted nothing removed, least of all for a typo.
    options.report_only = any(_is_meant_as_report_only(argument) for argument in arguments)
    return options


def _is_meant_as_report_only(argument: str) -> bool:
    flag, _, _value = argument.partition("=")
    name = flag.lstrip(_DASHES)
    if name == flag:
        return False
    return name.startswith("report") or bool(suggestion(name, ["report-only"]))


def _likely_config(positionals: list[str]) -> str:
    """The value of an unknown flag is among the positional arguments too, so not each of them is a config."""
    for argument in positionals:
        is_config_url = re.match("s3://|https://.*[.](ya?ml|json)", argument)
        path, _, _pin = argument.partition("#")
        if argument == "-" or is_config_url or os.path.isfile(path):
            return argument
    return ""


def _name(text: str) -> str:
    if not text.isprintable():
        raise argparse.ArgumentTypeError("it must be one line of text")
    return text.strip()


def _wait_handle(text: str) -> str:
    if not text:
        return ""

    # This is slow to load, and a run without --wait-handle must not wait for it before its guard is armed.
    from agent.config.settings import WAIT_HANDLE

    try:
        return str(WAIT_HANDLE.convert(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"the URL {error}") from None
