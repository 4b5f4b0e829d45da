"""`status`: shows how the run went. It only reads, and must never load boto3, requests, structlog or yaml."""

from __future__ import annotations

import argparse
import json
import time

from agent.cli.arguments import Parser, duration
from agent.cli.output import say
from agent.cli.timings import waterfall
from agent.errors import AgentError
from agent.host.machine import Machine, this_machine
from agent.promise.life import Notice, gate
from agent.promise.phases import LAUNCH, ON_SERVICE
from agent.promise.record import FAILED, NEVER_RAN, PENDING, RUNNING, SUCCEEDED
from agent.run import deadlock
from agent.state.drain_wait import read_drain_wait
from agent.state.store import Store, all_records
from agent.state.summary import Summary
from agent.state.view import View, status_view
from agent.terminal import STDERR, STDOUT, wants_colour

WAIT_SECONDS = 35 * 60
MARKER_SECONDS = 2
_POLL_SECONDS = 0.2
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
    parser.add_switch("--wait", help="wait for a verdict, even if no run has begun yet")
    parser.add_argument("--timeout", metavar="D", type=duration, help="how long --wait waits (default: 35m)")
    options = parser.parse_args(arguments)
    if options.timeout is not None and not options.wait:
        parser.error("--timeout goes with --wait")
    return options


def status(arguments: list[str]) -> int:
    options = parse_status(arguments)
    machine = this_machine()

    if options.wait:
        seconds = WAIT_SECONDS if options.timeout is None else options.timeout
        view, state = _wait(machine, seconds)
    else:
        view = status_view(machine)
        state = view["state"]

    if options.json:
        say(json.dumps(view, indent=2))
    elif options.timings and view["state"] != NEVER_RAN:
        say(waterfall(view))
    else:
        summary = Summary(machine.layout, colour=wants_colour(STDOUT))
        say(summary.status(view))
    return EXIT_CODES[state]


def _wait(machine: Machine, seconds: float) -> tuple[View, str]:
    """Wait until the instance is in service, or never will be. Return the last view, and the state to exit with."""
    began = time.monotonic()
    until = began + seconds

    while True:
        _refuse_deadlock(machine)
        # This is asked first, so that the view is no older than the answer.
        service_state = _service_state(machine, since=began)
        view = status_view(machine)
        state = _combined_state(view, service_state)

        if state != RUNNING:
            # The caller may go straight on to read the marker, so that is given a moment to be written.
            if not _is_marker_due(view):
                break
            until = min(until, time.monotonic() + MARKER_SECONDS)

        seconds_left = until - time.monotonic()
        if seconds_left <= 0:
            break
        time.sleep(min(_POLL_SECONDS, seconds_left))

    if state == FAILED and not _has_failed_run(view):
        say("the launch succeeded, but the instance is on its way out", fd=STDERR)
    return view, state


def _refuse_deadlock(machine: Machine) -> None:
    for phase in (LAUNCH, ON_SERVICE):
        store = Store(machine.layout, phase)
        if deadlock.is_called_by_a_step(machine, store) or deadlock.is_called_by_awaited_userdata(machine, store):
            message = "the launch is waiting for the script that called `status --wait`, so the wait would never end"
            raise AgentError("bad_usage", message, "take the call out of the script, or end it with &")


def _service_state(machine: Machine, since: float) -> str:
    """Return SUCCEEDED if the instance has entered service, FAILED if it never will, and otherwise RUNNING."""
    # In a warm pool, only a target state that the watcher has read since then shows that the instance is not leaving.
    target = None
    last_poll = Store(machine.layout, LAUNCH).recall("target")
    if isinstance(last_poll, list) and last_poll[0] >= since:
        target = last_poll[1]

    records = all_records(machine.layout)
    if LAUNCH not in records:
        return RUNNING
    if read_drain_wait(Store(machine.layout, LAUNCH), records):
        return FAILED
    return gate(records, Notice(machine.boot_id(), machine.wall_time(), target))


def _combined_state(view: View, service_state: str) -> str:
    if view["state"] not in (SUCCEEDED, FAILED):
        return RUNNING
    if _has_failed_run(view):
        return FAILED
    return service_state


def _awaited_runs(view: View) -> list[View]:
    """Return the launch, and the run of on_service if there is one."""
    runs = [view]
    if ON_SERVICE in view["phases"]:
        runs.append(view["phases"][ON_SERVICE])
    return runs


def _has_failed_run(view: View) -> bool:
    return any(run["state"] == FAILED for run in _awaited_runs(view))


def _is_marker_due(view: View) -> bool:
    for run in _awaited_runs(view):
        for signal in run["signals"]:
            is_untried = signal["state"] == PENDING and not signal["detail"]
            if signal["target"] == "codedeploy" and is_untried:
                return True
    return False
