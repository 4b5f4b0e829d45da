"""Puts a status into words, for a terminal, the serial console and the end of a run."""

from __future__ import annotations

import os
import re
from collections import Counter

from agent.durations import show_duration
from agent.host.layout import Layout
from agent.promise.phases import CFN_INIT, LAUNCH, RERUN
from agent.promise.record import (
    DELIVERED,
    FAILED,
    NEVER_RAN,
    PENDING,
    RUNNING,
    SKIPPED,
    SUCCEEDED,
    UNDELIVERED,
    UNKNOWN,
)
from agent.state.advice import advise
from agent.state.store import Store
from agent.state.view import View
from agent.terminal import Labels, paint, printable, shorten

_MOST_STEPS = 8
_MOST_CLUES = 3
_OUTPUT_LINES = 6
_CLUE_LINES = 8
_OUTPUT_BYTES = 8192

_LINE_WIDTH = 160
_STEP_STATE_WIDTH = 11
_STEP_NAME_WIDTH = 40
_IGNORED_ERROR_WIDTH = 50
_SIGNAL_TARGET_WIDTH = 15
_SIGNAL_STATE_WIDTH = 12

# A hint that matches this can be followed only on the instance itself.
_ON_THE_HOST = re.compile(
    r"bootstrap-agent (status|logs|run|clean|doctor)|journalctl|systemctl|systemd-|dmesg|/var/log"
)
_COLOURS = {
    SUCCEEDED: "green",
    DELIVERED: "green",
    FAILED: "red",
    UNDELIVERED: "red",
    RUNNING: "yellow",
    UNKNOWN: "yellow",
    PENDING: "yellow",
}
_ONLY_CFN_INIT_RAN = "`bootstrap-agent run` never ran on this instance, but cfn-init did"
_NOTHING_RAN = (
    "never ran on this instance\n"
    "next: check that the userdata calls `bootstrap-agent run`, and /var/log/cloud-init-output.log"
)


def runs_of(status: View) -> dict[str, View]:
    """Return every run in a status, by phase."""
    runs = {}
    if status["state"] != NEVER_RAN:
        runs[LAUNCH] = status
    runs.update(status["phases"])
    if "rerun" in status:
        runs[RERUN] = status["rerun"]
    return runs


class Summary:
    def __init__(self, layout: Layout, *, colour: bool = False, for_later: bool = False) -> None:
        """`for_later` is for a reader who comes when the instance has gone, and the signals are long sent."""
        self._layout = layout
        self._colour = colour
        self._for_later = for_later

    def status(self, status: View) -> str:
        blocks = []
        if status["state"] == NEVER_RAN:
            has_cfn_init_run = CFN_INIT[0] in status["phases"]
            blocks.append(_ONLY_CFN_INIT_RAN if has_cfn_init_run else _NOTHING_RAN)

        for phase, view in runs_of(status).items():
            blocks.append(self.run(phase, view))
        if "health_check" in status:
            blocks.append(self._failing_check(status["health_check"]))
        return "\n\n".join(blocks)

    def run(self, phase: str, view: View) -> str:
        lines = [self.headline(phase, view)]
        if phase in (LAUNCH, RERUN):
            for key in ("config", "fingerprint"):
                if view.get(key):
                    lines.append(f"{key}: {printable(view[key])}")
            if view.get("agent_version"):
                lines.append(f"agent: {printable(view['agent_version'])}")

        if view["reason"]:
            lines.append(self.error(view["reason"]))
            lines += self._last_output(phase, view)

        lines += self._step_table(view["steps"])
        lines += self.signal_lines(view)
        if view["state"] == FAILED and not self._for_later:
            lines.append(advise(phase, view))
        return "\n".join(lines)

    def failure(self, phase: str, view: View) -> str:
        """Describe a failed run briefly, without its steps and signals."""
        lines = [self.headline(phase, view), self.error(view["reason"])]
        lines += self._last_output(phase, view)
        return "\n".join(lines)

    def headline(self, phase: str, view: View) -> str:
        text = self._painted_state(view["state"])
        if phase != LAUNCH:
            text = f"{phase} {text}"
        elif view["instance_id"]:
            text += f" on {view['instance_id']}"

        if view.get("started_at"):
            preposition = "for" if view["state"] == RUNNING else "after"
            text += f" {preposition} {show_duration(view['seconds'])} (began {view['started_at']})"
        if view.get("report_only"):
            text += ", report only"
        if view.get("detail"):
            text += f": {view['detail']}"
        return text

    def error(self, reason: View) -> str:
        parts = []
        if reason["where"]:
            parts.append(reason["where"])
        if reason["step"]:
            parts.append(f'step "{reason["step"]}"')
        if reason["message"]:
            parts.append(reason["message"])

        label = paint("error", "red", self._colour)
        text = f"{label} ({reason['code']}): {printable(': '.join(parts))}"
        if self._is_useful_hint(reason["hint"]):
            text += f"\nhint: {printable(reason['hint'])}"
        return text

    def signal_lines(self, view: View) -> list[str]:
        """Return the lines about the run's signals, and then its warnings."""
        return self._signal_table(view) + self._warnings(view)

    def key_lines(self, phase: str, view: View) -> list[str]:
        """Return the few lines that say most about a failure: the step's last output, or else the first clue."""
        output = self._step_output(phase, view)
        if output:
            return output

        clues = self._clues(phase)
        if not clues:
            return []
        title, lines = clues[0]
        room = _OUTPUT_LINES - 1
        return [f"{title}:", *lines[-room:]]

    def _failing_check(self, check: View) -> str:
        if check["failures"] is None:
            count = "not counted yet, as the application may still be starting"
        else:
            count = f"{check['failures']} of {check['limit']} failures in a row"
        label = paint("failing", "yellow", self._colour)
        return f"health check {label}: {count}\nlast answer: {printable(check['answer'])}"

    def _is_useful_hint(self, hint: str) -> bool:
        if not hint:
            return False
        return not (self._for_later and _ON_THE_HOST.search(hint))

    def _painted_state(self, state: str, width: int = 0) -> str:
        return paint(state.ljust(width), _COLOURS.get(state, "dim"), self._colour)

    def _signal_table(self, view: View) -> list[str]:
        signals = [signal for signal in view["signals"] if self._is_worth_a_line(signal, view)]
        if not signals:
            return []

        lines = ["signals:"]
        for signal in signals:
            target = signal["target"].ljust(_SIGNAL_TARGET_WIDTH)
            state = self._painted_state(signal["state"], _SIGNAL_STATE_WIDTH)
            lines.append(f"  {target}{state}{printable(signal['detail'])}".rstrip())
        return lines

    def _is_worth_a_line(self, signal: View, view: View) -> bool:
        if self._for_later and signal["state"] == PENDING:
            return False
        if signal["target"] != "codedeploy" or view.get("codedeploy"):
            return True

        # The marker is written even where CodeDeploy is not used. There it is shown only if it gave trouble.
        return signal["state"] != DELIVERED and bool(signal["detail"])

    def _warnings(self, view: View) -> list[str]:
        warnings = []
        for signal in view["signals"]:
            if signal["state"] in (UNKNOWN, UNDELIVERED):
                warnings.append(f"{signal['target']} may be waiting, and has not been told")
        warnings += view.get("warnings", [])

        label = paint("warning", "yellow", self._colour)
        return [f"{label}: {printable(warning)}" for warning in warnings]

    def _step_table(self, steps: list[View]) -> list[str]:
        if not steps:
            return []

        heading = "steps:"
        if len(steps) > _MOST_STEPS:
            heading += f" {_count_states(steps)}"
            steps = _notable_steps(steps)

        longest_name = max(len(step["name"]) for step in steps)
        width = min(_STEP_NAME_WIDTH, longest_name)
        labels = Labels(width)

        lines = [heading]
        for step in steps:
            state = self._painted_state(step["state"], _STEP_STATE_WIDTH)
            text = f"{labels.of(step['name']):{width}}  {_step_notes(step)}"
            lines.append(f"  {state}{printable(text)}".rstrip())
        return lines

    def _last_output(self, phase: str, view: View) -> list[str]:
        try:
            blocks = [("last output", self._step_output(phase, view))]
            blocks += self._clues(phase)
        except PermissionError:
            return ["last output: only root can read it"]

        lines = []
        for title, block in blocks:
            if block:
                lines.append(f"{title}:")
                lines += [f"  | {line}" for line in block]
        return lines

    def _step_output(self, phase: str, view: View) -> list[str]:
        """Return the last lines of the step that failed."""
        names = [step["name"] for step in view["steps"]]
        failed_name = view["reason"]["step"]
        if failed_name not in names:
            return []

        path = self._layout.step_log(phase, names.index(failed_name))
        try:
            with open(path, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                file.seek(max(0, size - _OUTPUT_BYTES))
                output = file.read()
        except PermissionError:
            raise
        except OSError:
            return []
        return _last_lines(output.decode("utf-8", "replace"), _OUTPUT_LINES)

    def _clues(self, phase: str) -> list[tuple[str, list[str]]]:
        """Return the title and the last lines of the first few diagnostics that may explain the failure."""
        clues = []
        for title, text, is_clue in Store(self._layout, phase).diagnostics():
            if is_clue:
                lines = _last_lines(text or "(no output)", _CLUE_LINES)
                clues.append((printable(title), lines))
        return clues[:_MOST_CLUES]


def _count_states(steps: list[View]) -> str:
    counts = Counter(step["state"] for step in steps)
    return ", ".join(f"{count} {state}" for state, count in counts.items())


def _notable_steps(steps: list[View]) -> list[View]:
    """Pick from a long list the steps that failed or are running, and their neighbours; or else the last steps."""
    notable = [index for index, step in enumerate(steps) if step["state"] in (FAILED, RUNNING)]
    # If there are too many, the failures that were ignored give way.
    notable.sort(key=lambda index: steps[index]["ignored"])
    notable = notable[:_MOST_STEPS]
    if not notable:
        notable = [len(steps) - 1]

    def distance(index: int) -> int:
        return min(abs(index - other) for other in notable)

    nearest = sorted(range(len(steps)), key=distance)[:_MOST_STEPS]
    return [steps[index] for index in sorted(nearest)]


def _step_notes(step: View) -> str:
    notes = []
    if step["state"] not in (PENDING, SKIPPED):
        notes.append(show_duration(step["seconds"]))
    if step["changed"] and step["state"] == SUCCEEDED:
        notes.append("changed")
    if step["attempts"] > 1:
        notes.append(f"{step['attempts']} attempts")

    if step["ignored"]:
        notes.append(f"ignored: {shorten(step['reason']['message'], _IGNORED_ERROR_WIDTH)}")
    elif step["detail"]:
        notes.append(step["detail"])
    return ", ".join(notes)


def _last_lines(text: str, count: int) -> list[str]:
    lines = text.rstrip().splitlines()
    return [shorten(printable(line), _LINE_WIDTH) for line in lines[-count:]]
