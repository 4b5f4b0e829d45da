"""`status`. It only reads, and imports nothing slow."""

from __future__ import annotations

import argparse
import json
import time

from agent.cli.arguments import Parser, duration
from agent.cli.output import say
from agent.errors import AgentError
from agent.host.machine import Machine, this_machine
from agent.promise.life import Notice, gate
from agent.promise.phases import LAUNCH, ON_SERVICE
from agent.promise.record import FAILED, NEVER_RAN, PENDING, RUNNING, SUCCEEDED
from agent.state.store import Store, all_records
from agent.state.view import View, status_view
from agent.terminal import wants_colour

WAIT_SECONDS = 35 * 60
MARKER_SECONDS = 2
EXIT_CODES = {SUCCEEDED: 0, FAILED: 1, RUNNING: 3, NEVER_RAN: 4}


def parse_status(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "status",
        "Show how the run went. Needs no root and no network.\n"
        "Exits 0 succeeded, 1 failed, 3 still running or --wait timed out, 4 never ran on this instance.",
        "",
        "--json",
        "--wait --timeout 20m      # the CodeDeploy BeforeInstall gate",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the status as JSON")
    form.add_argument("--timings", action="store_true", help="draw where the time went")
    parser.add_argument("--wait", action="store_true", help="wait for a verdict, even if no run has begun yet")
    parser.add_argument("--timeout", metavar="D", type=duration, help="how long --wait waits (default: 35m)")
    options = parser.parse_args(arguments)
    if options.timeout is not None and not options.wait:
        parser.error("--timeout goes with --wait")
    return options


def status(arguments: list[str]) -> int:
    options = parse_status(arguments)
    machine = this_machine()
    if options.wait:
        view, code = _wait(machine, WAIT_SECONDS if options.timeout is None else options.timeout)
    else:
        view = status_view(machine)
        code = EXIT_CODES[view["state"]]
    if options.json:
        say(json.dumps(view, indent=2))
    elif options.timings and view["state"] != NEVER_RAN:
        from agent.cli.timings import waterfall

        say(waterfall(view))
    else:
        from agent.state.summary import Summary

        say(Summary(machine.layout, colour=wants_colour(1)).status(view))
    return code


def _wait(machine: Machine, seconds: float) -> tuple[View, int]:
    began = time.monotonic()
    until = began + seconds
    while True:
        _refuse_deadlock(machine)
        entered = _has_entered_service(machine, began)  # asked first, so that the view is no older
        view = status_view(machine)
        state = view["state"]
        if state == SUCCEEDED:
            state = FAILED if view["phases"].get(ON_SERVICE, view)["state"] == FAILED else entered
        if state in (SUCCEEDED, FAILED):  # whoever waited may go straight on to read the marker
            until = min(until, time.monotonic() + MARKER_SECONDS) if _is_marker_due(view) else 0
        if time.monotonic() >= until:
            if state == FAILED and all(run["state"] != FAILED for run in (view, view["phases"].get(ON_SERVICE, view))):
                say("the launch succeeded, but the instance is on its way out", fd=2)
            return view, EXIT_CODES[state if state in (SUCCEEDED, FAILED) else RUNNING]
        time.sleep(min(0.2, max(0, until - time.monotonic())))


def _refuse_deadlock(machine: Machine) -> None:
    from agent.run import deadlock  # Only now, as a plain `status` must stay quick.

    for phase in (LAUNCH, ON_SERVICE):
        store = Store(machine.layout, phase)
        if deadlock.is_called_by_a_step(machine, store) or deadlock.is_called_by_awaited_userdata(machine, store):
            message = "the launch is waiting for the script that called `status --wait`, so the wait would never end"
            raise AgentError("bad_usage", message, "take the call out of the script, or end it with &")


def _has_entered_service(machine: Machine, since: float) -> str:
    """In a warm pool, only a look at IMDS that the watcher has had `since` then shows that it is not leaving."""
    seen = Store(machine.layout, LAUNCH).recall("target")
    target = seen[1] if isinstance(seen, list) and seen[0] >= since else None
    records = all_records(machine.layout)
    return gate(records, Notice(machine.boot_id(), machine.wall_time(), target)) if LAUNCH in records else RUNNING


def _is_marker_due(view: View) -> bool:
    signals = [*view["signals"], *view["phases"].get(ON_SERVICE, view)["signals"]]
    return any(one["target"] == "codedeploy" and one["state"] == PENDING and not one["detail"] for one in signals)
