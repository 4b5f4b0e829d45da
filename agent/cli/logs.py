"""`logs`."""

from __future__ import annotations

import argparse
import codecs
import time

from agent.cli.arguments import Parser
from agent.cli.output import say
from agent.errors import AgentError, suggestion
from agent.host.machine import this_machine
from agent.logs.step_output import held_back_log
from agent.promise.record import NEVER_RAN, PENDING, RUNNING
from agent.state.summary import runs_of
from agent.state.view import status_view
from agent.terminal import printable, printable_output


def parse_logs(arguments: list[str]) -> argparse.Namespace:
    parser = Parser("logs", "Show what the steps printed, with secrets masked. Needs root.", "", "migrate", "--follow")
    parser.add_argument("step", metavar="STEP", nargs="?", help="a step's name, as `status` shows it (default: all)")
    parser.add_argument(
        "--follow", "-f", action="store_true", help="keep printing until the step, or the run, has ended"
    )
    return parser.parse_args(arguments)


def logs(arguments: list[str]) -> int:
    options = parse_logs(arguments)
    machine = this_machine()
    printer = _Printer()
    while True:
        status = status_view(machine)
        runs = runs_of(status)
        steps = [(phase, i, step) for phase, view in runs.items() for i, step in enumerate(view["steps"])]
        chosen = [entry for entry in steps if options.step in (None, entry[2]["name"])]
        running = any(view["state"] == RUNNING for view in runs.values()) or not runs
        if options.step and not chosen and not (options.follow and running and not steps):
            names = [step["name"] for _, _, step in steps]
            hint = suggestion(options.step, names) or "`bootstrap-agent status --json` lists the steps"
            raise AgentError("no_such_step", f'there is no step "{options.step}"', hint)
        if not runs and not options.follow:
            raise AgentError(NEVER_RAN, "the agent never ran on this instance", "see bootstrap-agent status")
        for phase, index, step in chosen:
            titled = not options.step or len(chosen) > 1
            title = f"==> {phase + ': ' if len(runs) > 1 else ''}{step['name']} <==" if titled else ""
            path = machine.layout.step_log(phase, index)
            if not (printer.show(str(path), title) and printer.show(str(held_back_log(path)), "")):
                return 0
        if options.step and chosen:
            running = any(step["state"] in (PENDING, RUNNING) for _, _, step in chosen)
        if not (options.follow and running):
            return 0
        time.sleep(0.2)


class _Printer:
    def __init__(self) -> None:
        self._positions: dict[str, int] = {}
        self._decoders: dict[str, codecs.IncrementalDecoder] = {}
        self._last_path, self._mid_line = "", False

    def show(self, path: str, title: str) -> bool:
        """Print what is new in one log. Tells whether anyone is still reading."""
        try:
            with open(path, "rb") as file:
                file.seek(min(self._positions.get(path, 0), file.seek(0, 2)))  # a long log is cut back to its tail
                data = file.read()
                self._positions[path] = file.tell()
        except FileNotFoundError:
            return True
        except PermissionError:
            raise AgentError("access_denied", "only root can read the steps' output", "use sudo") from None
        decoder = self._decoders.setdefault(path, codecs.getincrementaldecoder("utf-8")("replace"))
        text = printable_output(decoder.decode(data))
        if not text:
            return True
        if title and path != self._last_path:
            text = ("\n" if self._mid_line else "") + printable(title) + "\n" + text
        self._last_path, self._mid_line = path, not text.endswith("\n")
        return say(text, end="")
