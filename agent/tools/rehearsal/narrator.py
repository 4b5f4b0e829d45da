"""Prints one timeline of a rehearsal, from the agent's log, its steps' output and what the simulated AWS saw."""

from __future__ import annotations

import contextlib
import json
import time
from datetime import datetime
from pathlib import Path
from typing import Any, Callable, NamedTuple

from agent.durations import show_duration
from agent.host.layout import Layout
from agent.state.run import CLOUD_INIT
from agent.state.store import Store, Unreadable
from agent.terminal import paint, printable, shorten
from agent.tools.rehearsal.settings import SHOWN, Rehearsal
from agent.tools.simulator import Event, SimulatedAws

MOST_LINES_A_STEP = 200
LONGEST_LINE = 1000
# A step's output starts in the same column as the text of the timeline.
_INDENT = " " * 24
_COLOUR_OF_LEVEL = {"error": "red", "warning": "yellow"}
_STEP_ENDS = ("step_succeeded", "step_failed", "step_skipped", "step_failure_ignored")
# These events are left out, as the simulated AWS's own events or the closing report say the same.
_HIDDEN_EVENTS = ("not_supplied", "phase_started", "signal_delivered", "signal_not_needed")
_HIDDEN_FIELDS = ("event", "level", "timestamp", "phase", "process", "exception", "config", "version", "changed")


class _StepId(NamedTuple):
    phase: str
    name: str


class _LogEntry(NamedTuple):
    time: float
    fields: dict[str, Any]


class _Tail:
    """Follows a file that is still being written."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self.lines_seen = 0

    def new_lines(self, *, is_complete: bool = False) -> list[str]:
        """Until the file is complete, a last line that has no newline yet is left for the next call."""
        try:
            with open(self._path, "rb") as file:
                file.seek(self._offset)
                data = file.read()
        except OSError:
            return []

        if not is_complete:
            whole_lines, newline, _ = data.rpartition(b"\n")
            data = whole_lines + newline
        if not data:
            return []
        self._offset += len(data)
        return data.decode("utf-8", "replace").removesuffix("\n").split("\n")


class Narrator:
    """Prints the timeline at each `catch_up`. Its public attributes are what the log has shown so far.

    In a dry run, which is a rehearsal without `--execute`, a step prints its values and does not run.
    """

    def __init__(self, aws: SimulatedAws, layout: Layout, say: Callable[[str], object], *, colour: bool) -> None:
        self._aws = aws
        self._layout = layout
        self._say = say
        self._colour = colour
        self._began = time.time()
        self._log = _Tail(layout.agent_log)
        self._is_dry_run = not Rehearsal.of(layout).executes
        self._printed_event_count = 0
        self._group_state = ""
        self._running_steps: dict[_StepId, _Tail] = {}
        self._step_numbers: dict[str, dict[str, int]] = {}
        # Output needs a heading, unless it is from the step that the line above it named.
        self._last_named: _StepId | None = None

        # Maps each command-line flag that would supply a missing value to whether a placeholder was used for it.
        self.not_supplied: dict[str, bool] = {}
        self.failed_phases: list[str] = []
        self.watcher_listens = False  # Until the watcher listens for SIGHUP, that signal would end it.
        self.watcher_is_blind = False  # The watcher cannot reach IMDS.

    def catch_up(self) -> None:
        """Print all that has happened since the last call."""
        entries: list[_LogEntry | Event] = list(self._new_log_entries())
        events = self._aws.events[self._printed_event_count :]
        self._printed_event_count += len(events)
        entries.extend(events)

        for entry in sorted(entries, key=lambda entry: entry.time):
            if isinstance(entry, Event):
                self._print_aws_event(entry)
            else:
                self._track(entry)
                self._print_log_entry(entry)

        if not self._is_dry_run:
            for step in self._running_steps:
                self._print_output(step)

    def _new_log_entries(self) -> list[_LogEntry]:
        entries = []
        for line in self._log.new_lines():
            # A power cut may tear a line.
            with contextlib.suppress(ValueError):
                fields = json.loads(line)
                logged_at = datetime.fromisoformat(fields["timestamp"].replace("Z", "+00:00"))
                entries.append(_LogEntry(logged_at.timestamp(), fields))
        return entries

    def _print_aws_event(self, event: Event) -> None:
        if event.listener == "group":
            if event.text == self._group_state:
                return
            self._group_state = event.text
        self._print(event.time, event.listener, event.text, "bold")

    def _track(self, entry: _LogEntry) -> None:
        """Keep track of the steps, the watcher and the failures."""
        fields = entry.fields
        event = fields["event"]
        step = _step_of(fields)
        if event == "not_supplied":
            self.not_supplied[fields["flag"]] = fields["stood_in"]
        elif event in ("watching", "imds_lost"):
            self.watcher_listens = True
            self.watcher_is_blind = event == "imds_lost"
        elif event == "run_failed":
            self.failed_phases.append(step.phase)
        elif event in ("run_started", "run_resumed"):
            self._step_numbers.pop(step.phase, None)
        elif event == "step_started":
            step_log = self._layout.step_log(step.phase, self._number_of(step))
            self._running_steps[step] = _Tail(step_log)
        elif event in _STEP_ENDS and step in self._running_steps:
            self._end_step(step, entry.time)

    def _end_step(self, step: _StepId, at: float) -> None:
        # In a dry run a step is printed only when it ends, so that no other line splits its output.
        if self._is_dry_run and not self._judges_userdata(step):
            self._print(at, step.phase, f'would run step "{step.name}"', "")
            self._last_named = step
        self._print_output(step, is_complete=True)
        del self._running_steps[step]

    def _print_log_entry(self, entry: _LogEntry) -> None:
        fields = entry.fields
        if fields["level"] == "debug" or fields["event"] in _HIDDEN_EVENTS:
            return
        is_printed_as_would_run = fields["event"] == "step_started" or fields.get("why") == SHOWN
        if self._is_dry_run and is_printed_as_would_run:
            return

        step = _step_of(fields)
        self._print(entry.time, step.phase, _describe(fields), _COLOUR_OF_LEVEL.get(fields["level"], ""))
        self._last_named = step

    def _judges_userdata(self, step: _StepId) -> bool:
        """The step that judges the userdata is the only one that runs even in a dry run."""
        try:
            states = Store(self._layout, step.phase).steps()
        except Unreadable:
            return False
        return any(state.name == step.name and state.kind == CLOUD_INIT for state in states)

    def _number_of(self, step: _StepId) -> int:
        """Return the step's place in its phase, or -1 if that is not known."""
        numbers = self._step_numbers.get(step.phase, {})
        if step.name not in numbers:
            # A config's steps are planned only once cloud-init has ended, so the list may have grown.
            with contextlib.suppress(Unreadable):
                states = Store(self._layout, step.phase).steps()
                numbers = {state.name: number for number, state in enumerate(states)}
                self._step_numbers[step.phase] = numbers
        return numbers.get(step.name, -1)

    def _print_output(self, step: _StepId, *, is_complete: bool = False) -> None:
        tail = self._running_steps[step]
        for line in tail.new_lines(is_complete=is_complete):
            tail.lines_seen += 1
            if tail.lines_seen <= MOST_LINES_A_STEP:
                # A progress bar redraws its line after each carriage return, so only its last state is kept.
                _, _, last_state = line.rstrip("\r").rpartition("\r")
                self._print_output_line(step, last_state)
            elif tail.lines_seen == MOST_LINES_A_STEP + 1:
                self._print_output_line(step, "[and more]")

    def _print_output_line(self, step: _StepId, text: str) -> None:
        if self._last_named != step:
            self._say(f"{_INDENT}{printable(step.name)}:")
            self._last_named = step
        margin = paint("|", "dim", self._colour)
        self._say(f"{_INDENT}{margin} {shorten(printable(text), LONGEST_LINE)}")

    def _print(self, at: float, who: str, text: str, colour: str) -> None:
        self._last_named = None
        seconds = max(0, at - self._began)
        self._say(f"{seconds:6.1f}s  {who:15}{paint(printable(text), colour, self._colour)}")


def _step_of(fields: dict[str, Any]) -> _StepId:
    """The name is empty for an entry that is not about a step."""
    return _StepId(fields.get("phase", "watcher"), fields.get("step", ""))


def _describe(fields: dict[str, Any]) -> str:
    text: str = fields["event"].replace("_", " ")
    details = {key: value for key, value in fields.items() if key not in _HIDDEN_FIELDS}
    if text == "run failed":
        first_line, _, _ = str(details.get("message")).partition("\n")
        return f"run failed: {first_line}"

    if text.startswith("step "):
        name = details.pop("step")
        text = f'step "{name}" {text.removeprefix("step ")}'
    if "seconds" in details:
        seconds = details.pop("seconds")
        text += f" after {show_duration(seconds)}"
    for key, value in details.items():
        text += f" {key}={json.dumps(value, ensure_ascii=False)}"
    return text
