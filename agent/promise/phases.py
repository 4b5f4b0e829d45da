"""The phases of an instance's life. Each is a run of its own, with its own record, lock and guard."""

from __future__ import annotations

from typing import NamedTuple

LAUNCH, RERUN = "launch", "rerun"
ON_BOOT, ON_SERVICE, ON_TERMINATE = "on_boot", "on_service", "on_terminate"
RELEASE = "release"  # answers a termination hook when there is nothing left to drain
HEALTH = "health"  # reports a health check that kept failing
# A call of cfn-init takes the first of these that is free: it may be another call's child, so it cannot wait.
CFN_INIT = ("cfn_init", *(f"cfn_init_{number}" for number in range(2, 9)))

LAUNCH_HOOK, TERMINATION_HOOK = "launch", "termination"


class Phase(NamedTuple):
    sections: tuple[str, ...] = ()  # of the config. With none, the run has only a verdict to send
    deadline: str = "deadline"  # the config's key
    hook: str = ""  # the kind that it answers. Such phases move the instance in or out of service
    on_success: tuple[str, ...] = ()  # the listeners, in order
    on_failure: tuple[str, ...] = ()  # "health" is the one that removes an instance
    own_config: bool = False  # else it runs the launch's saved copy
    best_effort: bool = False  # it does what it can, even with a full disk or a lookup that fails
    resumes: bool = True  # after a reboot
    needs_imds: bool = True


# CONTINUE comes before SUCCESS, on which a rolling update removes an old instance.
_GOOD_NEWS = ("codedeploy", "lifecycle", "cloudformation", "wait_handle")
_BAD_NEWS = ("codedeploy", "console", "evidence", "cloudformation", "wait_handle", "lifecycle", "health")

PHASES = {
    LAUNCH: Phase(
        ("steps", "on_service"), hook=LAUNCH_HOOK, on_success=_GOOD_NEWS, on_failure=_BAD_NEWS, own_config=True
    ),
    ON_BOOT: Phase(("on_boot",), resumes=False),
    ON_SERVICE: Phase(("on_service",), hook=LAUNCH_HOOK, on_success=_GOOD_NEWS, on_failure=_BAD_NEWS),
    ON_TERMINATE: Phase(
        ("on_terminate",),
        deadline="drain_deadline",
        hook=TERMINATION_HOOK,
        on_success=("lifecycle",),
        on_failure=("console", "evidence", "lifecycle"),
        best_effort=True,
    ),
    RELEASE: Phase(hook=TERMINATION_HOOK, on_success=("lifecycle",), on_failure=("lifecycle",), best_effort=True),
    HEALTH: Phase(on_failure=("console", "evidence", "health")),
    RERUN: Phase(("steps", "on_service"), own_config=True),
    **dict.fromkeys(CFN_INIT, Phase(("steps",), own_config=True, resumes=False, needs_imds=False)),
}
