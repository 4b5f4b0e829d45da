"""A status in words, for a terminal, the serial console and the end of a run."""

from __future__ import annotations

import os
import re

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
from agent.state.store import Store
from agent.state.view import View
from agent.terminal import Labels, paint, printable, shorten

MOST_STEPS = 8
OUTPUT_LINES, CLUE_LINES = 6, 8
MOST_CLUES, MOST_ONLY = 3, 5
_ON_THE_HOST = re.compile(
    r"bootstrap-agent (status|logs|run|clean|doctor)|journalctl|systemctl|systemd-|dmesg|/var/log"
)
_BUILT_IN_KINDS = ("cloud_init", "units", "ready")  # `run --again` has none of these.
_COLOURS = {
    **dict.fromkeys((SUCCEEDED, DELIVERED), "green"),
    **dict.fromkeys((FAILED, UNDELIVERED), "red"),
    **dict.fromkeys((RUNNING, UNKNOWN, PENDING), "yellow"),
}


def runs_of(status: View) -> dict[str, View]:
    """Every run in a status, by phase."""
    launch = {} if status["state"] == NEVER_RAN else {LAUNCH: status}
    return {**launch, **status["phases"], **({RERUN: status["rerun"]} if "rerun" in status else {})}


class Summary:
    def __init__(self, layout: Layout, *, colour: bool = False, for_later: bool = False) -> None:
        """`for_later` is for a reader who comes when the instance has gone, and the signals are long sent."""
        self._layout, self._colour, self._for_later = layout, colour, for_later

    def status(self, status: View) -> str:
        blocks = [self.run(phase, view) for phase, view in runs_of(status).items()]
        if status["state"] == NEVER_RAN and CFN_INIT[0] in status["phases"]:
            blocks.insert(0, "`bootstrap-agent run` never ran on this instance, but cfn-init did")
        elif status["state"] == NEVER_RAN:
            blocks.insert(
                0,
                "never ran on this instance\n"
                "next: check that the userdata calls `bootstrap-agent run`, and /var/log/cloud-init-output.log",
            )
        return "\n\n".join(blocks)

    def run(self, phase: str, view: View) -> str:
        lines = [self.headline(phase, view)]
        if phase in (LAUNCH, RERUN):
            lines += [f"{key}: {printable(view[key])}" for key in ("config", "fingerprint") if view.get(key)]
        if view["reason"]:
            lines += [self.error(view["reason"]), *self._last_output(phase, view)]
        lines += self._steps(view["steps"]) + self.told(view)
        if view["state"] == FAILED and not self._for_later:
            lines.append(self.next_move(phase, view))
        return "\n".join(lines)

    def failure(self, phase: str, view: View) -> str:
        return "\n".join([self.headline(phase, view), self.error(view["reason"]), *self._last_output(phase, view)])

    def headline(self, phase: str, view: View) -> str:
        words = [] if phase == LAUNCH else [phase]
        words.append(self._state(view["state"]))
        if view["instance_id"] and phase == LAUNCH:
            words += ["on", view["instance_id"]]
        if view.get("started_at"):
            span = "for" if view["state"] == RUNNING else "after"
            words += [span, show_duration(view["seconds"]), f"(began {view['started_at']})"]
        return " ".join(words) + (f": {view['detail']}" if view.get("detail") else "")

    def error(self, reason: View) -> str:
        step = reason["step"] and f'step "{reason["step"]}"'
        text = ": ".join(filter(None, (reason["where"], step, reason["message"])))
        is_useful = reason["hint"] and not (self._for_later and _ON_THE_HOST.search(reason["hint"]))
        hint = f"\nhint: {printable(reason['hint'])}" if is_useful else ""
        return f"{paint('error', 'red', self._colour)} ({reason['code']}): {printable(text)}{hint}"

    def told(self, view: View) -> list[str]:
        shown = [signal for signal in view["signals"] if self._is_worth_a_line(signal, view)]
        lines = ["signals:"] if shown else []
        for signal in shown:
            state = self._state(signal["state"], 12)
            lines.append(f"  {signal['target']:15}{state}{printable(signal['detail'])}".rstrip())
        warnings = [
            f"{signal['target']} may be waiting, and has not been told"
            for signal in view["signals"]
            if signal["state"] in (UNKNOWN, UNDELIVERED)
        ] + view.get("warnings", [])
        return lines + [f"{paint('warning', 'yellow', self._colour)}: {printable(text)}" for text in warnings]

    @staticmethod
    def next_move(phase: str, view: View) -> str:
        import shlex

        step = view["reason"]["step"]
        look = f"read `bootstrap-agent logs {printable(shlex.quote(step))}`, " if step else ""
        command = printable(shlex.join(["bootstrap-agent", "run", "--again", *_what_is_left(view["steps"])]))
        kind = next((one["kind"] for one in view["steps"] if one["name"] == step), "")
        can_repeat = phase in (LAUNCH, RERUN) and kind not in _BUILT_IN_KINDS and bool(view.get("config"))
        return f"next: {look}fix the cause" + (f", and try the fix here with `{command}`" if can_repeat else "")

    def telling_lines(self, phase: str, view: View) -> list[str]:
        """The few that say most: the step's own last ones, unless it was silent."""
        clues = [[f"{title}:", *lines[-OUTPUT_LINES + 1 :]] for title, lines in self._clues(phase)]
        return (self._step_output(phase, view) or next(iter(clues), []))[-OUTPUT_LINES:]

    def _is_worth_a_line(self, signal: View, view: View) -> bool:
        if self._for_later and signal["state"] == PENDING:
            return False
        is_quiet = signal["state"] == DELIVERED or not signal["detail"]
        return bool(signal["target"] != "codedeploy" or view.get("codedeploy") or not is_quiet)

    def _state(self, state: str, width: int = 0) -> str:
        return paint(state.ljust(width), _COLOURS.get(state, "dim"), self._colour)

    def _steps(self, steps: list[View]) -> list[str]:
        """All of a short list; of a long one, those that failed or run, and their neighbours."""
        if not steps:
            return []
        shown, counts = steps, ""
        if len(steps) > MOST_STEPS:
            notable = [i for i, step in enumerate(steps) if step["state"] in (FAILED, RUNNING)]
            notable = sorted(notable, key=lambda i: steps[i]["ignored"])[:MOST_STEPS] or [len(steps) - 1]
            nearest = sorted(range(len(steps)), key=lambda i: min(abs(i - n) for n in notable))
            shown = [steps[i] for i in sorted(nearest[:MOST_STEPS])]
            states = [step["state"] for step in steps]
            counts = " " + ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states))
        width = min(40, max(len(step["name"]) for step in shown))
        labels = Labels(width)
        lines = [f"steps:{counts}"]
        for step in shown:
            notes = [
                "" if step["state"] in (PENDING, SKIPPED) else show_duration(step["seconds"]),
                "changed" if step["changed"] and step["state"] == SUCCEEDED else "",
                f"{step['attempts']} attempts" if step["attempts"] > 1 else "",
                f"ignored: {shorten(step['reason']['message'], 50)}" if step["ignored"] else step["detail"],
            ]
            text = f"{labels.of(step['name']):{width}}  {', '.join(filter(None, notes))}"
            lines.append(f"  {self._state(step['state'], 11)}{printable(text)}".rstrip())
        return lines

    def _last_output(self, phase: str, view: View) -> list[str]:
        try:
            blocks = [("last output", self._step_output(phase, view)), *self._clues(phase)]
        except PermissionError:
            return ["last output: only root can read it"]
        return [line for title, lines in blocks if lines for line in (f"{title}:", *(f"  | {one}" for one in lines))]

    def _step_output(self, phase: str, view: View) -> list[str]:
        names = [step["name"] for step in view["steps"]]
        if view["reason"]["step"] not in names:
            return []
        try:
            with open(self._layout.step_log(phase, names.index(view["reason"]["step"])), "rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - 8192))
                return _last_lines(file.read().decode("utf-8", "replace"), OUTPUT_LINES)
        except PermissionError:
            raise
        except OSError:
            return []

    def _clues(self, phase: str) -> list[tuple[str, list[str]]]:
        clues = [(title, text) for title, text, is_clue in Store(self._layout, phase).diagnostics() if is_clue]
        return [
            (printable(title), _last_lines(text or "(no output)", CLUE_LINES)) for title, text in clues[:MOST_CLUES]
        ]


def _last_lines(text: str, count: int) -> list[str]:
    return [shorten(printable(line), 160) for line in text.rstrip().splitlines()[-count:]]


def _what_is_left(steps: list[View]) -> list[str]:
    """The flags of a re-run that repeats no finished step."""
    steps = [step for step in steps if step["kind"] not in _BUILT_IN_KINDS]
    is_left = [(step["state"] == FAILED and not step["ignored"]) or step["detail"] == "not reached" for step in steps]
    left = [step["name"] for step, flag in zip(steps, is_left) if flag]
    if len(left) in (0, len(steps)):
        return []
    # One that ran beside the failure, or an `always` step, has finished after it.
    if not all(is_left[is_left.index(True) :]) and len(left) <= MOST_ONLY:
        return [word for name in left for word in ("--only", name)]
    return ["--from", left[0]]
