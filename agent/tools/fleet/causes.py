"""From boots to what can be said of them: their causes, what those share, and how long the good ones take."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from agent.promise.phases import LAUNCH
from agent.promise.record import FAILED
from agent.state.boot_line import BootLine

TRAITS = {
    "zone": "zone",
    "image": "image",
    "type": "instance_type",
    "group": "group_name",
    "config": "config",
    "fingerprint": "fingerprint",
}
SHARED, APART = 0.8, 0.3  # of the failures that have a trait; and how much smaller a share of the rest must be
SLOWEST_STEPS = 3
# An exit code, a signal, a status and a script's line tell causes apart. Other numbers, ids and addresses do not.
_TELLING = r"(?:exit|signal|status|HTTP|line) \d+"
_VARYING = re.compile(rf"({_TELLING})|(?:[0-9a-f]*:){{2,}}[0-9a-f]*|[\w.-]*\d[\w.-]*")


class _Tally(NamedTuple):
    """Some boots, counted once, so that the work for a cause does not grow with the number of other causes."""

    boots: int
    values: dict[str, Counter[str]]  # of each trait. A run that does not say counts neither way
    totals: dict[str, int]

    @classmethod
    def of(cls, boots: Sequence[BootLine]) -> _Tally:
        values = {
            name: Counter(getattr(boot, field) for boot in boots if getattr(boot, field))
            for name, field in TRAITS.items()
        }
        return cls(len(boots), values, {name: sum(counts.values()) for name, counts in values.items()})


def pattern_of(message: str) -> str:
    return _VARYING.sub(lambda found: found[1] or "*", message.partition("; still running")[0])


def analyse(boots: Sequence[BootLine]) -> dict[str, Any]:
    failed = [boot for boot in boots if boot.state == FAILED]
    good = [boot for boot in boots if boot.state != FAILED]
    groups = defaultdict(list)
    for boot in failed:
        groups[boot.phase, boot.code, boot.step, pattern_of(boot.message)].append(boot)
    # With no good boots on record, the other failures are all there is to compare with.
    compared_with = _Tally.of(good or failed)
    causes = [
        _cause(same, compared_with, is_among_them=not good) for same in sorted(groups.values(), key=len, reverse=True)
    ]
    launches = [boot for boot in boots if boot.phase == LAUNCH]
    good_launches = [boot for boot in launches if boot.state != FAILED]
    return {
        "runs": len(boots),
        "failed": len(failed),
        "causes": causes,
        "failure_rate": 1 - len(good_launches) / len(launches) if good_launches else None,
        "seconds": _spread([boot.seconds for boot in good_launches]) if good_launches else None,
        "slowest_steps": _slowest_steps(good_launches),
    }


def _cause(boots: Sequence[BootLine], compared_with: _Tally, *, is_among_them: bool) -> dict[str, Any]:
    own = _Tally.of(boots)
    shared = [_shared(name, own, compared_with, is_among_them) for name in TRAITS]
    example = boots[-1]
    return {
        "code": example.code,
        "step": example.step or None,
        "count": len(boots),
        "instances": [boot.instance_id for boot in boots],
        "phase": example.phase,
        "message": example.message,
        "last_lines": list(example.last_lines),
        "first": boots[0].ended_at,
        "last": example.ended_at,
        "shared": [trait for trait in shared if trait],
    }


def _shared(name: str, own: _Tally, compared_with: _Tally, is_among_them: bool) -> dict[str, Any] | None:
    if own.totals[name] < 2:  # one failure shares everything with itself
        return None
    value, count = own.values[name].most_common(1)[0]
    share = count / own.totals[name]
    rest_boots = compared_with.boots
    rest_total = compared_with.totals[name]
    rest_count = compared_with.values[name][value]
    if is_among_them:
        rest_boots -= own.boots
        rest_total -= own.totals[name]
        rest_count -= count
    if rest_boots and not rest_total:
        return None
    rest_share = rest_count / rest_total if rest_total else None
    if share < SHARED or share - (rest_share or 0) < APART:
        return None
    return {"trait": name, "value": value, "count": count, "share_of_rest": rest_share}


def _slowest_steps(boots: Sequence[BootLine]) -> list[dict[str, Any]]:
    """By the time that they take in all, so that one slow boot's steps do not head the list."""
    times = defaultdict(list)
    for step in (step for boot in boots for step in boot.slowest):
        times[step["name"]].append(step["seconds"])
    names = sorted(times, key=lambda name: -sum(times[name]))[:SLOWEST_STEPS]
    return [{"step": name, **_spread(times[name])} for name in names]


def _spread(seconds: Sequence[float]) -> dict[str, float]:
    ordered = sorted(seconds)
    return {name: ordered[math.ceil(share * len(ordered)) - 1] for name, share in (("median", 0.5), ("p95", 0.95))}
