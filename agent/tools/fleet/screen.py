"""The fleet on one screen."""

from __future__ import annotations

import calendar
import math
import time
from collections.abc import Sequence
from typing import Any

from agent.durations import show_duration
from agent.promise.phases import LAUNCH
from agent.state.boot_line import TIME
from agent.terminal import paint, printable, shorten

MOST_CAUSES, MOST_INSTANCES, LAST_LINES = 4, 3, 3
WIDTH, COLUMNS = 120, 48
BARS = "▁▂▃▄▅▆▇█"


def screen(found: dict[str, Any], failed_at: Sequence[str], since: float, now: float, *, colour: bool) -> str:
    lines = [_headline(found, now - since)]
    if failed_at:
        lines += _chart([calendar.timegm(time.strptime(stamp, TIME)) for stamp in failed_at], since, now)
    for cause in found["causes"][:MOST_CAUSES]:
        title, *rest = map(one_line, _cause(cause))
        lines += ["", paint(title, "red", colour), *rest]
    if others := found["causes"][MOST_CAUSES:]:
        lines += ["", f"and {sum(one['count'] for one in others)} more, of {len(others)} other causes: see --json"]
    if found["seconds"]:
        lines += ["", f"a good launch takes {_spread(found['seconds'])}"]
        lines += [one_line(f"  {shorten(step['step'], 60)}: {_spread(step)}") for step in found["slowest_steps"]]
    return "\n".join(lines)


def one_line(text: str) -> str:
    """An instance's text can neither drive the terminal nor pass for a line of ours."""
    return shorten(printable(text).replace("\n", " "), WIDTH)


def _headline(found: dict[str, Any], window: float) -> str:
    days, rest = divmod(round(window), 86400)
    span = f"in the last {f'{days}d' if days > 1 and not rest else show_duration(round(window))}"
    if found["failure_rate"] is None:
        return f"{found['failed']} failed {span}"
    return f"{found['failed']} of {found['runs']} runs failed {span}; {found['failure_rate']:.1%} of the launches"


def _chart(times: Sequence[float], since: float, now: float) -> list[str]:
    counts = [0] * COLUMNS
    for at in times:
        counts[max(0, min(COLUMNS - 1, int((at - since) / (now - since) * COLUMNS)))] += 1
    bars = "".join(BARS[math.ceil(count / max(counts) * len(BARS)) - 1] if count else "·" for count in counts)
    start, end = (time.strftime("%b %d %H:%M", time.gmtime(at)) for at in (since, now))
    each = show_duration(max(1, round((now - since) / COLUMNS)))
    return [f"  {bars}  at most {max(counts)} in {each}", f"  {start}{end:>{COLUMNS - len(start)}}  UTC"]


def _cause(cause: dict[str, Any]) -> list[str]:
    phase = "" if cause["phase"] == LAUNCH else f" in {cause['phase']}"
    step = f'step "{cause["step"]}": ' if cause["step"] else ""
    lines = [f"{cause['count']} x {cause['code']}{phase}: {step}{cause['message']}"]
    lines += [f"  | {line}" for line in cause["last_lines"][-LAST_LINES:]]
    if alike := [one for one in cause["shared"] if one["share_of_rest"] is None]:
        lines.append("  alike in: " + ", ".join(map(_trait, alike)))
    for one in (one for one in cause["shared"] if one["share_of_rest"] is not None):
        lines.append(f"  {one['count']} of them, and {one['share_of_rest']:.0%} of the rest: {_trait(one)}")
    more = f", and {cause['count'] - MOST_INSTANCES} more" if cause["count"] > MOST_INSTANCES else ""
    return [*lines, "  " + ", ".join(cause["instances"][::-1][:MOST_INSTANCES]) + more]


def _trait(one: dict[str, Any]) -> str:
    return f"{one['trait']} {one['value'][:12] if one['trait'] == 'fingerprint' else one['value']}"


def _spread(spread: dict[str, float]) -> str:
    return f"{show_duration(spread['median'])} at the median, {show_duration(spread['p95'])} at the 95th percentile"
