"""Draws where a run's time went, as a waterfall."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from agent.durations import show_duration
from agent.state.summary import runs_of
from agent.state.view import View
from agent.terminal import Labels, printable

BAR_WIDTH = 40
NAME_WIDTH = 28
MOST_ROWS = 20


class Row(NamedTuple):
    name: str
    start: float
    seconds: float

    @property
    def end(self) -> float:
        return self.start + self.seconds


def waterfall(status: View) -> str:
    return "\n\n".join(_draw(phase, view) for phase, view in runs_of(status).items())


def _draw(phase: str, view: View) -> str:
    verdict_at = view.get("seconds", 0)
    rows = _rows_of(view, verdict_at)
    last_end = max(row.end for row in rows)
    total = max(verdict_at, last_end) or 1

    lines = [f"{phase}: {view['state']}, {_format_seconds(total)}"]
    labels = Labels(NAME_WIDTH)
    for row in rows:
        label = labels.of(printable(row.name))
        lines.append(f"{label:{NAME_WIDTH}} |{_bar(row, total)}| {_format_seconds(row.seconds):>7}")
    return "\n".join(lines)


def _rows_of(view: View, verdict_at: float) -> list[Row]:
    started_steps = [step for step in view["steps"] if step["started"] is not None]
    steps = [Row(step["name"], step["started"], step["seconds"]) for step in started_steps]

    first_step_at = min((step.start for step in steps), default=verdict_at)
    rows = [Row("(start-up and config)", 0.0, first_step_at)]
    rows += _fold_quick_steps(steps)

    delivery_times = [signal["at"] for signal in view["signals"] if signal["state"] == "delivered"]
    if delivery_times:
        seconds = max(0, max(delivery_times) - verdict_at)
        rows.append(Row("(signals)", verdict_at, seconds))
    return rows


def _fold_quick_steps(steps: list[Row]) -> list[Row]:
    """Of many steps, the slowest keep their rows. Each run of others between them shares one."""
    if len(steps) <= MOST_ROWS:
        return steps

    slowest_first = sorted(steps, key=lambda step: step.seconds, reverse=True)
    slow_steps = set(slowest_first[: MOST_ROWS // 2])

    rows = []
    for is_slow, group in itertools.groupby(steps, key=lambda step: step in slow_steps):
        neighbours = list(group)
        if is_slow or len(neighbours) == 1:
            rows += neighbours
        else:
            start = min(step.start for step in neighbours)
            end = max(step.end for step in neighbours)
            rows.append(Row(f"({len(neighbours)} quick steps)", start, end - start))
    return rows


def _bar(row: Row, total: float) -> str:
    offset = min(BAR_WIDTH - 1, int(row.start / total * BAR_WIDTH))
    length = round(row.seconds / total * BAR_WIDTH)
    length = max(1, min(length, BAR_WIDTH - offset))
    return (" " * offset + "#" * length).ljust(BAR_WIDTH)


def _format_seconds(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    return show_duration(seconds)
