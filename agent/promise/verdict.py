"""A run succeeds on proof, and fails for want of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from agent.promise.group import Target
from agent.promise.phases import LAUNCH_HOOK, PHASES
from agent.promise.record import FAILED, PENDING, RUNNING, SKIPPED, SUCCEEDED, Reason, StepState

RUNNER_DIED = Reason(
    "runner_died",
    "the agent's runner was killed before it reached a verdict",
    "look for the out-of-memory killer in dmesg, and for what else stops processes on this host",
)
RUNNER_FROZE = Reason(
    "deadline_exceeded",
    "the agent's runner was frozen past the run's deadline, and was killed",
    "look for a stopped process, a full memory or a hung disk",
)
LEAVING = Reason("terminated", "the instance is being terminated")
_NO_DESTINATION = Reason(
    "destination_unknown",
    "neither IMDS nor Auto Scaling would say whether the instance is bound for a warm pool",
    "check IMDS, and that the role has autoscaling:DescribeAutoScalingInstances",
)
_POWERS_OFF = Reason(
    "powered_off",
    "the host is powering off before its launch has ended, so it cannot serve in its group",
    "find what in the userdata powers it off: a script may do that when its work has failed",
    step="cloud-init",
)
_UNFINISHED = Reason("internal_error", "the run ended before its steps did", "this is a bug: please report it")


class Proof(NamedTuple):
    """What is known when a run ends. As it stands, with nothing filled in, it proves nothing."""

    steps: Sequence[StepState] | None = None  # Every step of the plan, or None if there is no plan.
    error: Reason | None = None  # An error from outside the steps, such as the config or the disk.
    stopped: Reason | None = None  # The run was stopped by a signal, or by the runner's death.
    out_of_time: Reason | None = None  # No failure in itself, as an `always` step may end well after the deadline.
    destination: Target = Target.UNKNOWN
    powers_off: bool = False  # No failure outside a group, as a batch job ends so.


def verdict(phase: str, proof: Proof, refusal: Reason | None = None) -> Reason | None:
    """Why the run failed; None only if it succeeded. `refusal` is a reason that was known before it began."""
    if refusal:
        return refusal

    steps = proof.steps or ()
    step_failure = first_failure(steps)
    if step_failure:
        return step_failure
    if proof.error:
        return proof.error
    if proof.stopped:
        return blame(proof.stopped, steps)

    if PHASES[phase].hook == LAUNCH_HOOK:
        if proof.destination is Target.TERMINATED:
            return LEAVING
        if proof.destination is Target.UNKNOWN:
            return _NO_DESTINATION
        if proof.powers_off and proof.destination is not Target.NONE:
            return _POWERS_OFF

    is_proved = proof.steps is not None and all(ended_well(step) for step in proof.steps)
    if is_proved:
        return None
    return proof.out_of_time or _UNFINISHED


def ended_well(step: StepState) -> bool:
    if step.state == FAILED:
        return step.ignored
    return step.state in (SUCCEEDED, SKIPPED)


def first_failure(steps: Sequence[StepState]) -> Reason | None:
    """A step that was only stopped because another failed is never the reason."""
    failed = [step for step in steps if _has_failed_by_itself(step)]
    if not failed:
        return None
    earliest = min(failed, key=lambda step: step.ended)
    return earliest.reason


def _has_failed_by_itself(step: StepState) -> bool:
    if not step.reason or ended_well(step):
        return False
    return step.reason.code != "stopped"


def blame(reason: Reason, steps: Sequence[StepState]) -> Reason:
    """The reason of a run that was cut short, naming the step that was running."""
    for step in steps:
        if step.state == RUNNING:
            return reason._replace(step=step.name)
    return reason._replace(step=None)


def is_due(step: StepState) -> bool:
    """A step that has finished never runs again, however it ended."""
    return step.state in (PENDING, RUNNING)


def may_repeat(cut_off: StepState, repeatable: bool, retries: int) -> bool:
    """A command that a reboot cut off may have done any part of its work, so that attempt counts."""
    return repeatable or cut_off.attempts <= retries
