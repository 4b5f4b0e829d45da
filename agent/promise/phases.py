"""The phases of an instance's life. Each is a run of its own, with its own record, lock and guard."""

from __future__ import annotations

from typing import NamedTuple

LAUNCH = "launch"
RERUN = "rerun"  # `run --again`.
ON_BOOT = "on_boot"
ON_SERVICE = "on_service"
ON_TERMINATE = "on_terminate"
RELEASE = "release"  # It answers a termination hook when there is nothing left to drain.
REGISTER = "register"  # It tells the stack of a good launch, once the load balancers call the instance healthy.
HEALTH = "health"  # It reports a health check that kept failing.
# A call of cfn-init takes the first of these that is free: it may be another call's child, so it cannot wait.
CFN_INIT = ("cfn_init", *(f"cfn_init_{number}" for number in range(2, 9)))

LAUNCH_HOOK = "launch"
TERMINATION_HOOK = "termination"


class Phase(NamedTuple):
    sections: tuple[str, ...] = ()  # The config's sections that it runs. With none, it has only a verdict to send.
    deadline: str = "deadline"  # The config's key that holds its deadline.
    hook: str = ""  # The kind of hook that it answers. Such phases move the instance in or out of service.
    on_success: tuple[str, ...] = ()  # The listeners, in order.
    on_failure: tuple[str, ...] = ()  # The listener "health" is the one that removes an instance.
    own_config: bool = False  # Otherwise it runs the launch's saved copy.
    best_effort: bool = False  # It does what it can, even with a full disk or a lookup that fails.
    resumes: bool = True  # It goes on after a reboot.
    needs_imds: bool = True
    restarts: bool = False  # It runs no command, so a runner that dies is replaced, and the run goes on.


# CONTINUE comes before SUCCESS, on which a rolling update removes an old instance.
_GOOD_NEWS = ("codedeploy", "lifecycle", "cloudformation", "wait_handle")
_BAD_NEWS = ("codedeploy", "console", "evidence", "cloudformation", "wait_handle", "lifecycle", "health")

PHASES = {
    LAUNCH: Phase(
        sections=("steps", "on_service"),
        hook=LAUNCH_HOOK,
        on_success=_GOOD_NEWS,
        on_failure=_BAD_NEWS,
        own_config=True,
    ),
    ON_BOOT: Phase(
        sections=("on_boot",),
        on_failure=("console", "evidence"),
        resumes=False,
    ),
    ON_SERVICE: Phase(
        sections=("on_service",),
        hook=LAUNCH_HOOK,
        on_success=_GOOD_NEWS,
        on_failure=_BAD_NEWS,
    ),
    REGISTER: Phase(
        on_success=("cloudformation", "wait_handle"),
        on_failure=("console", "evidence", "cloudformation", "wait_handle"),
        restarts=True,
    ),
    ON_TERMINATE: Phase(
        sections=("on_terminate",),
        deadline="drain_deadline",
        hook=TERMINATION_HOOK,
        on_success=("lifecycle",),
        on_failure=("console", "evidence", "lifecycle"),
        best_effort=True,
    ),
    RELEASE: Phase(
        hook=TERMINATION_HOOK,
        on_success=("lifecycle",),
        on_failure=("console", "evidence", "lifecycle"),
        best_effort=True,
    ),
    HEALTH: Phase(
        on_failure=("console", "evidence", "health"),
    ),
    RERUN: Phase(
        sections=("steps", "on_service"),
        own_config=True,
    ),
}
_CFN_INIT_PHASE = Phase(sections=("steps",), own_config=True, resumes=False, needs_imds=False)
PHASES.update(dict.fromkeys(CFN_INIT, _CFN_INIT_PHASE))
