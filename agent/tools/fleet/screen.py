"""Shows the report on a fleet as text that fits one screen."""

from __future__ import annotations

import calendar
import math
import textwrap
import time
from collections.abc import Sequence
from typing import Any

from agent.durations import show_duration
from agent.promise.phases import LAUNCH
from agent.state.boot_line import TIME
from agent.terminal import paint, printable, shorten

MOST_CAUSES = 4
MOST_WARNINGS = 4
MOST_INSTANCES = 3
LAST_LINES = 3
LINE_WIDTH = 120
STEP_NAME_WIDTH = 60
FINGERPRINT_WIDTH = 12
CHART_COLUMNS = 48
BARS = "▁▂▃▄▅▆▇█"
SECONDS_PER_DAY = 86400


def screen(report: dict[str, Any], failed_at: Sequence[str], since: float, now: float, *, colour: bool) -> str:
    lines = [_headline(report, now - since)]
    if report["report_only"]:
        lines.append(_note_on_reports(report))
    if failed_at:
        lines += _chart(failed_at, since, now)

    for hook in report["waiting_hooks"][:MOST_WARNINGS]:
        lines.append("")
        lines += [paint(line, "red", colour) for line in _wrapped(f"{hook['count']} x ACT NOW: {hook['message']}")]
        lines += [one_line(line) for line in _group_details(hook)]

    for cause in report["causes"][:MOST_CAUSES]:
        lines.append("")
        lines.append(paint(one_line(_cause_title(cause)), "red", colour))
        lines += [one_line(line) for line in _cause_details(cause)]

    other_causes = report["causes"][MOST_CAUSES:]
    if other_causes:
        count = sum(cause["count"] for cause in other_causes)
        lines.append("")
        lines.append(f"and {count} more, of {len(other_causes)} other causes: see --json")

    lines += _warnings(report["warnings"], colour=colour)

    if report["seconds"]:
        lines.append("")
        lines.append(f"a good launch takes {_show_percentiles(report['seconds'])}")
        for step in report["slowest_steps"]:
            name = shorten(step["step"], STEP_NAME_WIDTH)
            lines.append(one_line(f"  {name}: {_show_percentiles(step)}"))
    return "\n".join(lines)


def one_line(text: str) -> str:
    """Make an instance's text safe to print, so that it can neither drive the terminal nor pass for a line of ours."""
    return shorten(printable(text).replace("\n", " "), LINE_WIDTH)


def _headline(report: dict[str, Any], window_seconds: float) -> str:
    window = f"in the last {_show_window(round(window_seconds))}"
    failure_rate = report["failure_rate"]
    are_all_reports = report["runs"] > 0 and report["report_only"] == report["runs"]
    verb = "would have failed" if are_all_reports else "failed"
    if failure_rate is None:
        return f"{report['failed']} {verb} {window}"
    return f"{report['failed']} of {report['runs']} runs {verb} {window}; {failure_rate:.1%} of the launches"


def _note_on_reports(report: dict[str, Any]) -> str:
    if report["report_only"] == report["runs"]:
        return "report only: no stack or hook was told, and nothing was removed"
    share = f"{report['report_only']} of the runs and {report['would_have_failed']} of the failures"
    return f"report only: {share}; for those, no stack or hook was told, and nothing was removed"


def _warnings(warnings: Sequence[dict[str, Any]], *, colour: bool) -> list[str]:
    if not warnings:
        return []

    lines = ["", "warnings of the runs that passed:"]
    for warning in warnings[:MOST_WARNINGS]:
        lines += [paint(line, "yellow", colour) for line in _wrapped(f"{warning['count']} x {warning['message']}")]
        lines += [one_line(line) for line in _group_details(warning)]
    if len(warnings) > MOST_WARNINGS:
        lines.append(f"and {len(warnings) - MOST_WARNINGS} other warnings: see --json")
    return lines


def _wrapped(warning: str) -> list[str]:
    """A warning ends with what to do, so it is not cut to one line."""
    return textwrap.wrap(printable(warning), LINE_WIDTH, subsequent_indent="    ", break_on_hyphens=False)


def _show_window(seconds: int) -> str:
    days, remainder = divmod(seconds, SECONDS_PER_DAY)
    if days > 1 and not remainder:
        return f"{days}d"
    return show_duration(seconds)


def _chart(failed_at: Sequence[str], since: float, now: float) -> list[str]:
    """Return a line of bars that shows when the failures were, and the axis to go below it."""
    window_seconds = now - since
    counts = [0] * CHART_COLUMNS
    for stamp in failed_at:
        seconds_in = calendar.timegm(time.strptime(stamp, TIME)) - since
        column = int(seconds_in / window_seconds * CHART_COLUMNS)
        # An instance's clock may put a failure outside the window.
        column = max(0, min(CHART_COLUMNS - 1, column))
        counts[column] += 1

    highest = max(counts)
    bars = "".join(_bar(count, highest) for count in counts)
    column_seconds = max(1, round(window_seconds / CHART_COLUMNS))
    start = _show_time(since)
    end = _show_time(now).rjust(CHART_COLUMNS - len(start))
    return [f"  {bars}  at most {highest} in {show_duration(column_seconds)}", f"  {start}{end}  UTC"]


def _bar(count: int, highest: int) -> str:
    if not count:
        return "·"
    height = math.ceil(count / highest * len(BARS))
    return BARS[height - 1]


def _cause_title(cause: dict[str, Any]) -> str:
    phase = "" if cause["phase"] == LAUNCH else f" in {cause['phase']}"
    step = f'step "{cause["step"]}": ' if cause["step"] else ""
    reports = f" ({cause['report_only']} report only)" if cause["report_only"] else ""
    return f"{cause['count']} x {cause['code']}{phase}{reports}: {step}{cause['message']}"


def _cause_details(cause: dict[str, Any]) -> list[str]:
    lines = [f"  | {line}" for line in cause["last_lines"][-LAST_LINES:]]
    return lines + _group_details(cause)


def _group_details(group: dict[str, Any]) -> list[str]:
    """Say what the boots with one cause, or one warning, have in common, and name the latest."""
    lines = []

    # A trait has no share of the rest when there were no other boots to compare with.
    uncompared = [_show_trait(trait) for trait in group["shared"] if trait["share_of_rest"] is None]
    if uncompared:
        lines.append("  alike in: " + ", ".join(uncompared))
    for trait in group["shared"]:
        if trait["share_of_rest"] is not None:
            share = f"{trait['share_of_rest']:.0%}"
            lines.append(f"  {trait['count']} of them, and {share} of the rest: {_show_trait(trait)}")

    latest = reversed(group["instances"][-MOST_INSTANCES:])
    instances = ", ".join(latest)
    if group["count"] > MOST_INSTANCES:
        instances += f", and {group['count'] - MOST_INSTANCES} more"
    lines.append(f"  {instances}")
    return lines


def _show_trait(trait: dict[str, Any]) -> str:
    value = trait["value"]
    if trait["trait"] == "fingerprint":
        value = value[:FINGERPRINT_WIDTH]
    return f"{trait['trait']} {value}"


def _show_time(seconds: float) -> str:
    return time.strftime("%b %d %H:%M", time.gmtime(seconds))


def _show_percentiles(seconds: dict[str, float]) -> str:
    return f"{show_duration(seconds['median'])} at the median, {show_duration(seconds['p95'])} at the 95th percentile"
