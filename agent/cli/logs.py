"""`logs`: shows what the steps printed."""

from __future__ import annotations

import argparse
import codecs
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from agent.cli.arguments import Parser
from agent.cli.output import say
from agent.errors import AgentError, suggestion
from agent.host.layout import Layout
from agent.host.machine import this_machine
from agent.logs.step_output import held_back_log
from agent.promise.record import NEVER_RAN, PENDING, RUNNING
from agent.state.summary import runs_of
from agent.state.view import View, status_view
from agent.terminal import printable, printable_output

_FOLLOW_POLL_SECONDS = 0.2


class _Step(NamedTuple):
    phase: str
    name: str
    state: str
    log: Path


def parse_logs(arguments: list[str]) -> argparse.Namespace:
    parser = Parser("logs", "Show what the steps printed, with secrets masked. Needs root.", "", "migrate", "--follow")
    parser.add_argument("step", metavar="STEP", nargs="?", help="a step's name, as `status` shows it (default: all)")
    parser.add_switch("--follow", "-f", help="keep printing until the step, or the run, has ended")
    return parser.parse_args(arguments)


def logs(arguments: list[str]) -> int:
    options = parse_logs(arguments)
    machine = this_machine()
    printer = _Printer()

    while True:
        runs = runs_of(status_view(machine))
        all_steps = _steps_of(runs, machine.layout)
        steps = [step for step in all_steps if options.step in (None, step.name)]
        is_running = not runs or any(run["state"] == RUNNING for run in runs.values())

        # A run lists no steps until it has read its config.
        awaits_steps = options.follow and is_running and not all_steps
        if options.step and not steps and not awaits_steps:
            raise _no_such_step(options.step, all_steps)
        if not runs and not options.follow:
            raise AgentError(NEVER_RAN, "the agent never ran on this instance", "see bootstrap-agent status")

        has_titles = not options.step or len(steps) > 1
        for step in steps:
            title = _title_of(step, with_phase=len(runs) > 1) if has_titles else ""
            printer.show(step.log, title)
            printer.show(held_back_log(step.log))
            if not printer.has_reader:
                return 0

        if options.step and steps:
            is_running = any(step.state in (PENDING, RUNNING) for step in steps)
        if not options.follow or not is_running:
            return 0
        time.sleep(_FOLLOW_POLL_SECONDS)


def _steps_of(runs: Mapping[str, View], layout: Layout) -> list[_Step]:
    steps = []
    for phase, run in runs.items():
        for index, step in enumerate(run["steps"]):
            steps.append(_Step(phase, step["name"], step["state"], layout.step_log(phase, index)))
    return steps


def _no_such_step(name: str, steps: Sequence[_Step]) -> AgentError:
    names = [step.name for step in steps]
    hint = suggestion(name, names) or "`bootstrap-agent status --json` lists the steps"
    return AgentError("no_such_step", f'there is no step "{name}"', hint)


def _title_of(step: _Step, *, with_phase: bool) -> str:
    if with_phase:
        return f"==> {step.phase}: {step.name} <=="
    return f"==> {step.name} <=="


class _LogReader:
    """Reads a log that may still be growing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read_new(self) -> str:
        try:
            with open(self._path, "rb") as file:
                # The file may have shrunk, as a long log is cut back to its head and its tail.
                size = file.seek(0, os.SEEK_END)
                file.seek(min(self._position, size))
                data = file.read()
                self._position = file.tell()
        except FileNotFoundError:
            return ""
        except PermissionError:
            raise AgentError("access_denied", "only root can read the steps' output", "use sudo") from None
        return self._decoder.decode(data)


class _Printer:
    def __init__(self) -> None:
        self.has_reader = True  # This turns false once stdout is closed.
        self._readers: dict[Path, _LogReader] = {}
        self._last_path: Path | None = None
        self._is_mid_line = False

    def show(self, path: Path, title: str = "") -> None:
        """Print what is new in one log. It gets its title unless it is the log that was printed last."""
        if path not in self._readers:
            self._readers[path] = _LogReader(path)
        text = printable_output(self._readers[path].read_new())
        if not text or not self.has_reader:
            return

        if title and path != self._last_path:
            text = f"{printable(title)}\n{text}"
            if self._is_mid_line:
                text = "\n" + text

        self._last_path = path
        self._is_mid_line = not text.endswith("\n")
        self.has_reader = say(text, end="")
