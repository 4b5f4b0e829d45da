"""`doctor`."""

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
from agent.state.request import Request, restore_environment
from agent.state.store import Store
from agent.terminal import paint, printable, wants_colour
from agent.tools.doctor.checkup import checkup
from agent.tools.doctor.findings import FAILED, OK, WARNING

_COLOURS = {OK: "green", WARNING: "yellow", FAILED: "red"}


def parse_doctor(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "doctor",
        "Check all that a boot relies on, from the instance, and give the fix for each finding.\n"
        "It changes nothing and signals nothing. Exits 1 if a check failed, else 0.",
        "",
        "s3://acme-boot/web/9f2c41d7.yaml --var stage=prod --json",
    )
    add = parser.add_argument
    add("config", metavar="CONFIG", nargs="?", default="", help="default: the launch's, which only root can see")
    parser.add_vars("a var that `run` is given, or that a step captures")
    add("--json", action="store_true", help="print the findings as JSON")
    add("--timeout", metavar="D", type=positive_duration, default=30.0, help="for all the checks (default: 30s)")
    return parser.parse_args(arguments)


def doctor(arguments: list[str]) -> int:
    options = parse_doctor(arguments)
    layout, console.silent = Layout(), True
    request = Store(layout, LAUNCH).request() or Request()
    restore_environment(request)
    source = options.config or ("" if is_stream(request.source) else request.source)
    request = request._replace(source=source, vars={**request.vars, **dict(options.var)})
    findings = [
        {"check": check, **{key: SECRETS.mask(text) for key, text in finding._asdict().items()}}
        for check, finding in checkup(layout, request, Deadline(options.timeout))
    ]
    failed = any(finding["state"] == FAILED for finding in findings)
    if options.json:
        say(json.dumps({"ok": not failed, "findings": findings}, indent=2))
        return int(failed)
    for finding in findings:
        state = paint(finding["state"].ljust(9), _COLOURS.get(finding["state"], "dim"), wants_colour(1))
        text = finding["detail"] + (f"\nfix: {finding['fix']}" if finding["fix"] else "")
        say(f"{state}{finding['check']:13}" + printable(text).replace("\n", "\n" + " " * 22))
    return int(failed)
