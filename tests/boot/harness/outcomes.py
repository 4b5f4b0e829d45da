"""Many cases in one run: each is a step that may fail, and the test reads how each went."""

from __future__ import annotations

import json
from typing import Any

from .guest import Guest

CHANGED = "changed"
SAME = "same"
SKIPPED = "skipped"

Steps = dict[str, dict[str, Any]]


def config_of(steps: Steps, **settings: Any) -> str:
    return json.dumps({**settings, "steps": [{"name": n, "ignore_errors": True, **step} for n, step in steps.items()]})


def outcomes(run: dict[str, Any]) -> dict[str, str]:
    """By step: CHANGED, SAME, SKIPPED, or the message and the hint of its failure."""

    def outcome(step: dict[str, Any]) -> str:
        if step["state"] == "failed":
            return f"{step['reason']['message']}; {step['reason'].get('hint', '')}"
        if step["state"] != "succeeded":
            return step["state"]
        return CHANGED if step["changed"] else SAME

    return {step["name"]: outcome(step) for step in run["steps"]}


def published(guest: Guest) -> dict[str, Any]:
    """The status, without the cost of starting Python in the guest."""
    return dict(json.loads(guest.read("/var/lib/bootstrap-agent/status.json")))


def run_again(guest: Guest, steps: Steps) -> dict[str, str]:
    guest.run(f"cat >/root/again.json <<'END'\n{config_of(steps)}\nEND\nbootstrap-agent run --again /root/again.json")
    return outcomes(published(guest)["rerun"])


def assert_outcomes(found: dict[str, str], expected: dict[str, str]) -> None:
    """For a failure, a part of its text is expected."""
    wrong = {
        name: found[name]
        for name, text in expected.items()
        if (found[name] != text if text in (CHANGED, SAME, SKIPPED) else text not in found[name])
    }
    assert not wrong, json.dumps(wrong, indent=1)


def check(guest: Guest, cases: dict[str, tuple[dict[str, Any], str]]) -> None:
    """Runs each case's step, and compares how it went."""
    found = run_again(guest, {name: step for name, (step, _) in cases.items()})
    assert_outcomes(found, {name: expected for name, (_, expected) in cases.items()})
