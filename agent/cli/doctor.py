"""`doctor`: checks, on the instance, all that a boot relies on."""

from __future__ import annotations

import argparse
import json

from agent.cli.arguments import Parser, positive_duration
from agent.cli.output import say
from agent.config.sources import is_stream
from agent.deadline import Deadline
from agent.host.layout import Layout
from agent.logs import console
from agent.promise.phases import LAUNCH
from agent.redaction import SECRETS
from agent.state.image_flags import with_image_flags
from agent.state.request import Request, restore_environment
from agent.state.store import Store
from agent.terminal import STDOUT, paint, printable, wants_colour
from agent.tools.doctor.checkup import checkup
from agent.tools.doctor.findings import FAILED, OK, WARNING

_COLOURS = {OK: "green", WARNING: "yellow", FAILED: "red"}
_STATE_WIDTH = 9
_CHECK_WIDTH = 13


def parse_doctor(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "doctor",
        "Check all that a boot relies on, from the instance, and give the fix for each finding.\n"
        "It changes nothing and signals nothing. Exits 1 if a check failed, else 0.",
        "",
        "s3://acme-boot/web/9f2c41d7.yaml --var stage=prod --json",
    )
    parser.add_argument(
        "config", metavar="CONFIG", nargs="?", default="", help="default: the launch's, which only root can see"
    )
    parser.add_vars("a var that `run` is given, or that a step captures")
    parser.add_switch("--report-only", help="check for a launch with that flag (default: as the launch or the image)")
    parser.add_switch("--json", help="print the findings as JSON")
    parser.add_argument(
        "--timeout", metavar="D", type=positive_duration, default=30.0, help="for all the checks (default: 30s)"
    )
    return parser.parse_args(arguments)


def doctor(arguments: list[str]) -> int:
    options = parse_doctor(arguments)
    console.silent = True
    layout = Layout()
    request = _request_to_check(layout, options)

    findings = []
    for check, finding in checkup(layout, request, Deadline(options.timeout)):
        masked = {key: SECRETS.mask(text) for key, text in finding._asdict().items()}
        findings.append({"check": check, **masked})
    has_failed = any(finding["state"] == FAILED for finding in findings)

    if options.json:
        say(json.dumps({"ok": not has_failed, "findings": findings}, indent=2))
    else:
        for entry in findings:
            say(_format_finding(entry))
    return 1 if has_failed else 0


def _request_to_check(layout: Layout, options: argparse.Namespace) -> Request:
    """Return the launch's request, with the flags over it. Its environment becomes this process's."""
    request = Store(layout, LAUNCH).request() or with_image_flags(Request(), layout)
    if options.report_only:
        request = request.as_report()
    restore_environment(request)

    source = options.config
    # A config that came on a stream cannot be read again.
    if not source and not is_stream(request.source):
        source = request.source
    return request._replace(source=source, vars={**request.vars, **dict(options.var)})


def _format_finding(finding: dict[str, str]) -> str:
    colour = _COLOURS.get(finding["state"], "dim")
    state = paint(finding["state"].ljust(_STATE_WIDTH), colour, wants_colour(STDOUT))
    check = finding["check"].ljust(_CHECK_WIDTH)

    text = finding["detail"]
    if finding["fix"]:
        text += f"\nfix: {finding['fix']}"
    indent = " " * (_STATE_WIDTH + _CHECK_WIDTH)
    return state + check + printable(text).replace("\n", "\n" + indent)
