"""Where a run's time went, as a waterfall."""

from __future__ import annotations

from agent.durations import show_duration
from agent.state.summary import runs_of
from agent.state.view import View
from agent.terminal import Labels, printable

BAR_WIDTH, NAME_WIDTH, MOST_ROWS = 40, 28, 20
Row = tuple[str, float, float]  # name, start, seconds


def waterfall(status: View) -> str:
    return "\n\n".join(_draw(phase, view) for phase, view in runs_of(status).items())


def _draw(phase: str, view: View) -> str:
    steps = [(s["name"], s["started"], s["seconds"]) for s in view["steps"] if s["started"] is not None]
    verdict_at = view.get("seconds", 0)
    rows = [
        ("(start-up and config)", 0.0, min((start for _, start, _ in steps), default=verdict_at)),
        *_folded(steps),
    ]
    if told := [signal["at"] for signal in view["signals"] if signal["state"] == "delivered"]:
        rows.append(("(signals)", verdict_at, max(0, max(told) - verdict_at)))
    total = max(verdict_at, *(start + seconds for _, start, seconds in rows)) or 1
    lines = [f"{phase}: {view['state']}, {_shown(total)}"]
    labels = Labels(NAME_WIDTH)
    for name, start, seconds in rows:
        offset = min(BAR_WIDTH - 1, int(start / total * BAR_WIDTH))
        bar = " " * offset + "#" * max(1, min(BAR_WIDTH - offset, round(seconds / total * BAR_WIDTH)))
        lines.append(f"{labels.of(printable(name)):{NAME_WIDTH}} |{bar:{BAR_WIDTH}}| {_shown(seconds):>7}")
    return "\n".join(lines)


def _folded(steps: list[Row]) -> list[Row]:
    """The slowest steps keep their rows. Each run of others between them shares one."""
    if len(steps) <= MOST_ROWS:
        return steps
    slowest = set(sorted(steps, key=lambda row: -row[2])[: MOST_ROWS // 2])
    rows: list[Row] = []
    quick: list[Row] = []
    for row in [*steps, None]:
        if row is not None and row not in slowest:
            quick.append(row)
            continue
        if len(quick) > 1:
            start, end = min(r[1] for r in quick), max(r[1] + r[2] for r in quick)
            quick = [(f"({len(quick)} quick steps)", start, end - start)]
        rows, quick = rows + quick + ([row] if row else []), []
    return rows


def _shown(seconds: float) -> str:
    return f"{seconds * 1000:.0f}ms" if seconds < 1 else show_duration(seconds)
