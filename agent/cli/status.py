"""`status`. It only reads, and imports nothing slow."""

from __future__ import annotations

import json
import time

from agent.cli.arguments import Parser, duration
from agent.cli.output import say
from agent.host.identity import boot_id
from agent.host.layout import Layout
from agent.promise.life import latest
from agent.state.record import FAILED, LAUNCH, NEVER_RAN, ON_SERVICE, PENDING, RUNNING, SUCCEEDED
from agent.state.store import all_records
from agent.state.view import View, status_view
from agent.terminal import wants_colour

WAIT_SECONDS = 35 * 60
EXIT_CODES = {SUCCEEDED: 0, FAILED: 1, RUNNING: 3, NEVER_RAN: 4}


def status(arguments: list[str]) -> int:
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
    layout = Layout()
    if options.wait:
        view, code = _wait(layout, WAIT_SECONDS if options.timeout is None else options.timeout)
    else:
        view = status_view(layout)
        code = EXIT_CODES[view["state"]]
    if options.json:
        say(json.dumps(view, indent=2))
    elif options.timings and view["state"] != NEVER_RAN:
        from agent.cli.timings import waterfall

        say(waterfall(view))
    else:
        from agent.state.summary import Summary

        say(Summary(layout, colour=wants_colour(1)).status(view))
    return code


def _wait(layout: Layout, seconds: float) -> tuple[View, int]:
    until = time.monotonic() + seconds
    while True:
        leaving_pool = _is_leaving_pool(layout)  # asked first: once it is not, the view shows `on_service`
        view = status_view(layout)
        state = view["state"]
        if state == SUCCEEDED:  # an instance that has left a warm pool is ready only after `on_service`
            state = RUNNING if leaving_pool else view["phases"].get(ON_SERVICE, view)["state"]
        # Whoever waited may go straight on to read the marker.
        marked = not any(
            s["target"] == "codedeploy" and s["state"] == PENDING and not s["detail"] for s in view["signals"]
        )
        if state in (SUCCEEDED, FAILED) and not marked:
            until = min(until, time.monotonic() + 2)
        elif state in (SUCCEEDED, FAILED):
            until = 0
        if time.monotonic() >= until:
            return view, EXIT_CODES[state if state in (SUCCEEDED, FAILED) else RUNNING]
        time.sleep(min(0.2, max(0, until - time.monotonic())))


def _is_leaving_pool(layout: Layout) -> bool:
    """It has booted since it went into a warm pool, and `on_service` is still to begin."""
    records = all_records(layout)
    return LAUNCH in records and (last := latest(records)).warmed and last.boot != boot_id(layout)
