"""Words the advice that follows a failure: which log to read, and how to try a fix."""

from __future__ import annotations

import shlex

from agent.promise.phases import LAUNCH, RERUN
from agent.promise.record import FAILED
from agent.state.view import NOT_REACHED, View
from agent.terminal import printable

_MOST_ONLY_FLAGS = 5
_BUILT_IN_KINDS = ("cloud_init", "units", "ready")  # `run --again` has none of these.


def advise(phase: str, view: View) -> str:
    advice = "fix the cause"

    step_name = view["reason"]["step"]
    if step_name:
        advice = f"read `bootstrap-agent logs {printable(shlex.quote(step_name))}`, {advice}"

    if _can_run_again(phase, view):
        command = shlex.join(["bootstrap-agent", "run", "--again", *_flags_for_the_rest(view["steps"])])
        advice += f", and try the fix here with `{printable(command)}`"
    return f"next: {advice}"


def _can_run_again(phase: str, view: View) -> bool:
    if phase not in (LAUNCH, RERUN) or not view.get("config"):
        return False

    for step in view["steps"]:
        if step["name"] == view["reason"]["step"]:
            return step["kind"] not in _BUILT_IN_KINDS
    return True


def _flags_for_the_rest(all_steps: list[View]) -> list[str]:
    """Return the flags of a re-run that repeats no finished step."""
    steps = [step for step in all_steps if step["kind"] not in _BUILT_IN_KINDS]
    unfinished = [step for step in steps if _is_unfinished(step)]
    if not unfinished or len(unfinished) == len(steps):
        return []

    # A step that ran beside the failed one, or an `always` step, may have finished after it. `--from` would repeat it.
    from_first_unfinished = steps[steps.index(unfinished[0]) :]
    would_repeat = len(from_first_unfinished) > len(unfinished)
    if not would_repeat or len(unfinished) > _MOST_ONLY_FLAGS:
        return ["--from", unfinished[0]["name"]]

    flags = []
    for step in unfinished:
        flags += ["--only", step["name"]]
    return flags


def _is_unfinished(step: View) -> bool:
    has_failed = step["state"] == FAILED and not step["ignored"]
    return bool(has_failed or step["detail"] == NOT_REACHED)
