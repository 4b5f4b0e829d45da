"""Groups boots by cause of failure or by warning, finds what each group has in common, and times the good boots."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from agent.promise.phases import LAUNCH
from agent.promise.record import FAILED
from agent.state.boot_line import LEFT_WAITING, BootLine

# A trait is something that failures may have in common. Each is named here with its field of BootLine.
TRAITS = {
    "zone": "zone",
    "image": "image",
    "type": "instance_type",
    "group": "group_name",
    "config": "config",
    "fingerprint": "fingerprint",
    "agent": "agent_version",
}
# A trait's value is reported when at least this share of a cause's failures have it,
LEAST_SHARE = 0.8
# and that share is at least this much greater than among the other boots.
LEAST_DIFFERENCE = 0.3
SLOWEST_STEPS = 3

# An exit code, a signal, a status and a script's line tell causes apart. Other numbers, ids and addresses do not.
_SIGNIFICANT_NUMBER = r"(?:exit|signal|status|HTTP|line) \d+"
_IPV6_ADDRESS = r"(?:[0-9a-f]*:){2,}[0-9a-f]*"
_WORD_WITH_DIGIT = r"[\w.-]*\d[\w.-]*"
_NUMBERS = re.compile(rf"(?P<significant>{_SIGNIFICANT_NUMBER})|{_IPV6_ADDRESS}|{_WORD_WITH_DIGIT}")


class _Tally(NamedTuple):
    """The traits of some boots, counted once, so that the work for a cause does not grow with the other causes."""

    boots: int
    values: dict[str, Counter[str]]  # For each trait, this counts the boots that have each value.
    totals: dict[str, int]  # For each trait, this counts the boots that give any value.

    @classmethod
    def of(cls, boots: Sequence[BootLine]) -> _Tally:
        values = {}
        totals = {}
        for trait, field in TRAITS.items():
            given = [getattr(boot, field) for boot in boots if getattr(boot, field)]
            values[trait] = Counter(given)
            totals[trait] = len(given)
        return cls(len(boots), values, totals)


def pattern_of(message: str) -> str:
    """Return the message without the parts that differ between two failures of one cause."""
    message, _, _ = message.partition("; still running")
    return _NUMBERS.sub(lambda match: match["significant"] or "*", message)


def analyse(boots: Sequence[BootLine]) -> dict[str, Any]:
    """Return the report that `fleet --json` prints."""
    failed = [boot for boot in boots if boot.state == FAILED]
    good = [boot for boot in boots if boot.state != FAILED]

    # With no good boots on record, the other failures are all there is to compare with.
    baseline = _Tally.of(good or failed)
    causes = [_describe_cause(group, baseline, is_in_baseline=not good) for group in _group_by_cause(failed)]

    launches = [boot for boot in boots if boot.phase == LAUNCH]
    good_launches = [boot for boot in launches if boot.state != FAILED]
    failure_rate = None
    seconds = None
    if good_launches:
        failure_rate = 1 - len(good_launches) / len(launches)
        seconds = _percentiles([boot.seconds for boot in good_launches])

    return {
        "runs": len(boots),
        "failed": len(failed),
        "report_only": _count_reports(boots),
        "would_have_failed": _count_reports(failed),
        "causes": causes,
        "waiting_hooks": _describe_warnings(boots, about_hooks=True),
        "warnings": _describe_warnings(good, about_hooks=False),
        "failure_rate": failure_rate,
        "seconds": seconds,
        "slowest_steps": _slowest_steps(good_launches),
    }


def _group_by_cause(failed: Sequence[BootLine]) -> list[list[BootLine]]:
    """The largest group comes first."""
    groups = defaultdict(list)
    for boot in failed:
        cause = (boot.phase, boot.code, boot.step, pattern_of(boot.message))
        groups[cause].append(boot)
    return sorted(groups.values(), key=len, reverse=True)


def _describe_cause(boots: Sequence[BootLine], baseline: _Tally, *, is_in_baseline: bool) -> dict[str, Any]:
    latest = boots[-1]
    return {
        "code": latest.code,
        "step": latest.step or None,
        "phase": latest.phase,
        "message": latest.message,
        "last_lines": list(latest.last_lines),
        **_describe_group(boots, baseline, is_in_baseline=is_in_baseline),
    }


def _describe_warnings(boots: Sequence[BootLine], *, about_hooks: bool) -> list[dict[str, Any]]:
    """Group the boots by each warning that they have, with the largest group first."""
    groups = defaultdict(list)
    latest_message = {}
    for boot in boots:
        warnings = [warning for warning in boot.warnings if (LEFT_WAITING in warning) == about_hooks]
        # A boot counts once, even if two of its warnings differ only in a number.
        by_pattern = {pattern_of(warning): warning for warning in warnings}
        latest_message.update(by_pattern)
        for pattern in by_pattern:
            groups[pattern].append(boot)

    baseline = _Tally.of(boots)
    described = []
    for pattern, group in groups.items():
        described.append({"message": latest_message[pattern], **_describe_group(group, baseline, is_in_baseline=True)})
    return sorted(described, key=lambda warning: warning["count"], reverse=True)


def _describe_group(boots: Sequence[BootLine], baseline: _Tally, *, is_in_baseline: bool) -> dict[str, Any]:
    tally = _Tally.of(boots)
    shared = []
    for trait in TRAITS:
        value = _shared_value(trait, tally, baseline, is_in_baseline)
        if value:
            shared.append(value)

    return {
        "count": len(boots),
        "report_only": _count_reports(boots),
        "instances": [boot.instance_id for boot in boots],
        "first": boots[0].ended_at,
        "last": boots[-1].ended_at,
        "shared": shared,
    }


def _count_reports(boots: Sequence[BootLine]) -> int:
    return sum(boot.report_only for boot in boots)


def _shared_value(trait: str, failures: _Tally, baseline: _Tally, is_in_baseline: bool) -> dict[str, Any] | None:
    """Describe the value of a trait that sets these failures apart from the rest of the boots, if one does."""
    if failures.totals[trait] < 2:
        # A single failure shares everything with itself.
        return None
    value, count = failures.values[trait].most_common(1)[0]
    share = count / failures.totals[trait]

    rest_boots = baseline.boots
    rest_total = baseline.totals[trait]
    rest_count = baseline.values[trait][value]
    if is_in_baseline:
        rest_boots -= failures.boots
        rest_total -= failures.totals[trait]
        rest_count -= count
    if rest_boots and not rest_total:
        # None of the other boots gives this trait, so they may well have the same value.
        return None

    rest_share = rest_count / rest_total if rest_total else None
    difference = share - (rest_share or 0)
    if share < LEAST_SHARE or difference < LEAST_DIFFERENCE:
        return None
    return {"trait": trait, "value": value, "count": count, "share_of_rest": rest_share}


def _slowest_steps(boots: Sequence[BootLine]) -> list[dict[str, Any]]:
    """Steps are ranked by the time that they take in all, so that one slow boot's steps do not head the list."""
    times = defaultdict(list)
    for boot in boots:
        for step in boot.slowest:
            times[step["name"]].append(step["seconds"])

    ranked = sorted(times, key=lambda name: sum(times[name]), reverse=True)
    return [{"step": name, **_percentiles(times[name])} for name in ranked[:SLOWEST_STEPS]]


def _percentiles(seconds: Sequence[float]) -> dict[str, float]:
    ordered = sorted(seconds)

    def nearest_rank(share: float) -> float:
        return ordered[math.ceil(share * len(ordered)) - 1]

    return {"median": nearest_rank(0.5), "p95": nearest_rank(0.95)}
