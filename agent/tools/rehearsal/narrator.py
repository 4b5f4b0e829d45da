"""One timeline, from the agent's log, its steps' output and what the simulated AWS saw."""

from __future__ import annotations

import contextlib
import json
import time
from datetime import datetime
from pathlib import Path
from typing import Any, Callable

from agent.durations import show_duration
from agent.host.layout import Layout
from agent.state.run import CLOUD_INIT
from agent.state.store import Store, Unreadable
from agent.terminal import paint, printable, shorten
from agent.tools.rehearsal.settings import SHOWN, Rehearsal
from agent.tools.simulator import SimulatedAws

MOST_LINES_A_STEP = 200
_STEP_ENDS = ("step_succeeded", "step_failed", "step_skipped", "step_failure_ignored")
# Told from AWS's side, or in the closing words.
_LEFT_OUT = ("not_supplied", "phase_started", "signal_delivered", "signal_not_needed")
_PLUMBING = ("event", "level", "timestamp", "phase", "process", "exception", "config", "version", "changed")


class _Tail:
    def __init__(self, path: Path) -> None:
        self._path, self._offset, self.count = path, 0, 0

    def lines(self, *, last: bool = False) -> list[str]:
        """Those that are new, and whole."""
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            file.seek(self._offset)
            data = file.read()
            data = data if last else data[: data.rfind(b"\n") + 1]
            self._offset += len(data)
            return data.decode("utf-8", "replace").removesuffix("\n").split("\n") if data else []
        return []


class Narrator:
    def __init__(self, aws: SimulatedAws, layout: Layout, say: Callable[[str], object], *, colour: bool) -> None:
        self._aws, self._layout, self._say, self._colour = aws, layout, say, colour
        self._began, self._log = time.time(), _Tail(layout.agent_log)
        self._shows = not Rehearsal.of(layout).executes
        self._events_told, self._group_state = 0, ""
        self._outputs: dict[tuple[str, str], _Tail] = {}  # of the running steps, by phase and name
        self._step_numbers: dict[str, dict[str, int]] = {}
        self._last_named: tuple[str, str] | None = None
        self.not_supplied: dict[str, bool] = {}  # each flag, and whether the run went on without it
        self.failed_phases: list[str] = []
        self.watcher_listens = False  # before that, SIGHUP would end it
        self.watcher_is_blind = False

    def catch_up(self) -> None:
        logged = []
        for line in self._log.lines():
            with contextlib.suppress(ValueError):  # a power cut may tear one
                fields = json.loads(line)
                logged.append((datetime.fromisoformat(fields["timestamp"].replace("Z", "+00:00")).timestamp(), fields))
        events = self._aws.events[self._events_told :]
        self._events_told += len(events)
        for at, entry in sorted([*logged, *((event.time, event) for event in events)], key=lambda pair: pair[0]):
            if isinstance(entry, dict):
                self._tell_logged(at, entry)
            elif entry.listener != "group" or entry.text != self._group_state:
                self._group_state = entry.text if entry.listener == "group" else self._group_state
                self._tell(at, entry.listener, entry.text, "bold")
        for step in () if self._shows else self._outputs:
            self._tell_output(step)

    def _tell_logged(self, at: float, fields: dict[str, Any]) -> None:
        event, phase = fields["event"], fields.get("phase", "watcher")
        step = phase, fields.get("step", "")
        if event == "not_supplied":
            self.not_supplied[fields["flag"]] = fields["stood_in"]
        elif event in ("watching", "imds_lost"):
            self.watcher_listens, self.watcher_is_blind = True, event == "imds_lost"
        elif event == "run_failed":
            self.failed_phases.append(phase)
        elif event in ("run_started", "run_resumed"):
            self._step_numbers.pop(phase, None)
        elif event == "step_started":
            self._outputs[step] = _Tail(self._layout.step_log(phase, self._number(*step)))
        elif event in _STEP_ENDS and step in self._outputs:
            if self._shows and not self._is_judge(*step):  # all at once, so that nothing comes between a step's values
                self._tell(at, phase, f'would run step "{step[1]}"', "")
                self._last_named = step
            self._tell_output(step, last=True)
            del self._outputs[step]
        is_shown = self._shows and (event == "step_started" or fields.get("why") == SHOWN)
        if fields["level"] != "debug" and event not in _LEFT_OUT and not is_shown:
            colour = {"error": "red", "warning": "yellow"}.get(fields["level"], "")
            self._tell(at, phase, _in_words(fields), colour)
            self._last_named = step

    def _is_judge(self, phase: str, name: str) -> bool:
        """The step that judges the userdata is the only one that always runs."""
        with contextlib.suppress(Unreadable):
            return any(step.name == name and step.kind == CLOUD_INIT for step in Store(self._layout, phase).steps())
        return False

    def _number(self, phase: str, name: str) -> int:
        """A config's steps are planned only once cloud-init has ended, so the list may have grown."""
        if name not in self._step_numbers.get(phase, {}):
            with contextlib.suppress(Unreadable):
                self._step_numbers[phase] = {s.name: i for i, s in enumerate(Store(self._layout, phase).steps())}
        return self._step_numbers.get(phase, {}).get(name, -1)

    def _tell_output(self, step: tuple[str, str], *, last: bool = False) -> None:
        tail = self._outputs[step]
        for line in tail.lines(last=last):
            tail.count += 1
            if tail.count > MOST_LINES_A_STEP + 1:
                continue
            if self._last_named != step:
                self._say(f"{'':24}{printable(step[1])}:")
                self._last_named = step
            text = line.rstrip("\r").rpartition("\r")[2] if tail.count <= MOST_LINES_A_STEP else "[and more]"
            self._say(f"{'':24}{paint('|', 'dim', self._colour)} {shorten(printable(text), 1000)}")

    def _tell(self, at: float, who: str, text: str, colour: str) -> None:
        self._last_named = None
        self._say(f"{max(0, at - self._began):6.1f}s  {who:15}{paint(printable(text), colour, self._colour)}")


def _in_words(fields: dict[str, Any]) -> str:
    words = fields["event"].replace("_", " ")
    details = {key: value for key, value in fields.items() if key not in _PLUMBING}
    if words == "run failed":
        return "run failed: " + str(details.get("message")).partition("\n")[0]
    if words.startswith("step "):
        words = f'step "{details.pop("step")}" {words.removeprefix("step ")}'
    if "seconds" in details:
        words += f" after {show_duration(details.pop('seconds'))}"
    return str(words + "".join(f" {key}={json.dumps(value, ensure_ascii=False)}" for key, value in details.items()))
