"""From boots to what can be said of them: their causes, what those share, and how long the good ones take."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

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


def pattern_of(message: str) -> str:
    return _VARYING.sub(lambda found: found[1] or "*", message.partition("; still running")[0])


def analyse(boots: Sequence[BootLine]) -> dict[str, Any]:
    failed = [boot for boot in boots if boot.state == FAILED]
    good = [boot for boot in boots if boot.state != FAILED]
    groups = defaultdict(list)
    for boot in failed:
        groups[boot.phase, boot.code, boot.step, pattern_of(boot.message)].append(boot)
    causes = [
        # With no good boots on record, the other failures are all there is to compare with.
        _cause(same, good or [boot for other in groups.values() if other is not same for boot in other])
        for same in sorted(groups.values(), key=len, reverse=True)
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


def _cause(boots: Sequence[BootLine], rest: Sequence[BootLine]) -> dict[str, Any]:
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
        "shared": [trait for name in TRAITS if (trait := _shared(name, boots, rest))],
    }


def _shared(name: str, boots: Sequence[BootLine], rest: Sequence[BootLine]) -> dict[str, Any] | None:
    """One failure shares everything with itself. A run that does not say counts neither way."""
    values, others = ([value for boot in some if (value := getattr(boot, TRAITS[name]))] for some in (boots, rest))
    if len(values) < 2:
        return None
    value, count = Counter(values).most_common(1)[0]
    rest_share = others.count(value) / len(others) if others else None
    if count / len(values) < SHARED or (rest and rest_share is None) or count / len(values) - (rest_share or 0) < APART:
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
