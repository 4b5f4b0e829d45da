"""Leaves a watcher behind a launch, if there is anything for one to watch. If that is not known, it leaves one."""

from __future__ import annotations

import contextlib

from agent.aws.instance import is_spot
from agent.deadline import Deadline
from agent.errors import AgentError, Denied
from agent.host.machine import Machine
from agent.logs import log
from agent.promise import bounds
from agent.promise.health import GROUP_UNSEEN
from agent.promise.life import is_pooled
from agent.promise.phases import LAUNCH
from agent.promise.record import RUNNING, SUCCEEDED, Record
from agent.signals.discovery import Discovery
from agent.state.request import Request
from agent.state.run import Run

FIRST_PAUSE_SECONDS = 1
LONGEST_PAUSE_SECONDS = 20
_IMDS_SECONDS = 1


def leave_watcher(run: Run, discovery: Discovery, patience: Deadline) -> bool:
    """Find out whether a watcher is needed, and start one if so. Return False if one is needed and is not running."""
    ask_group(run, discovery)
    return await_watcher(run.machine, run.record, run.request, patience)


def ask_group(run: Run, discovery: Discovery) -> None:
    """Learn whether the group has a later phase for this instance, through a hook or a warm pool, and store that."""
    if run.record.phase != LAUNCH or is_pooled(run.record):
        return
    may_be_in_group = _may_be_in_group(run, discovery)
    if not may_be_in_group:
        return

    _watch_if_spot(run, discovery)
    if discovery.calls_again is None:
        with contextlib.suppress(AgentError):
            calls_again = _group_calls_again(run.request, discovery, run.machine.deadline(bounds.CALL))
            discovery.note_calls_again(calls_again)

    is_unknown = discovery.calls_again is None
    if is_unknown and run.record.state == RUNNING:  # The group is asked again after the verdict.
        return

    may_call_again = is_unknown or bool(discovery.calls_again)
    # Another thread may have stored the pool as the destination meanwhile.
    run.watch(group=may_call_again or is_pooled(run.record))


def warn_if_group_is_unseen(run: Run, discovery: Discovery) -> bool:
    """Say, long before it matters, that nothing will limit the health check's removals. Tell whether it did."""
    may_remove = run.request.watch.health and not run.record.report_only and discovery.seems_in_group()
    if run.record.phase != LAUNCH or run.record.state != SUCCEEDED or not may_remove:
        return False
    if discovery.was_throttled:  # Other instances need these calls for their answers.
        return False

    try:
        discovery.group_settings(run.machine.deadline(bounds.CALL))
    except Denied:
        log.warning("health_unlimited", detail=GROUP_UNSEEN)
        return run.warn(GROUP_UNSEEN)
    except AgentError:
        return False  # A health report asks again.
    return False


def await_watcher(machine: Machine, record: Record, request: Request, patience: Deadline) -> bool:
    """Repeat `keep_watcher` until it returns True, or patience ends."""
    tries = 0
    while True:
        is_in_place = keep_watcher(machine, record, request)
        if is_in_place:
            return True
        if patience.stopped():
            return False

        # This is not `backoff.attempts`, as the pause must end as soon as the watcher is there.
        tries += 1
        pause = bounds.backoff(tries, FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS, machine.jitter())
        machine.clock.wait(machine.watcher().lock.holder, min(patience.remaining(), pause))


def keep_watcher(machine: Machine, record: Record, request: Request) -> bool:
    """Start a watcher if one is needed. Return False if one is needed and is not running yet."""
    if record.phase != LAUNCH or not request.watch.needed:
        return True
    return machine.watcher().ensure()


def _watch_if_spot(run: Run, discovery: Discovery) -> None:
    """The group is not asked for its balancers until a notice comes: that saves a call, and it may get one later."""
    if not run.request.listening.load_balancer or run.record.report_only:
        return
    with contextlib.suppress(AgentError):
        run.watch(spot=is_spot(discovery.aws.imds, run.machine.deadline(_IMDS_SECONDS)))


def _may_be_in_group(run: Run, discovery: Discovery) -> bool:
    if discovery.seems_in_group():
        return True
    # After a silent verdict no listener has looked for the group, so IMDS is asked here.
    if run.record.is_silent and run.record.instance_id and not run.request.watch.needed:
        target_state = discovery.target(run.machine.deadline(bounds.CALL))
        imds_is_silent = target_state is None
        return imds_is_silent or bool(target_state)
    return False


def _group_calls_again(request: Request, discovery: Discovery, deadline: Deadline) -> bool:
    """Return whether the group may start a later phase: it has a termination hook, or takes instances into a pool."""
    # A throttled account needs its calls for signals. It is cheaper to leave a watcher that may not be needed.
    if discovery.was_throttled:
        return True
    group = discovery.group(deadline)
    if not group:
        raise AgentError("aws_error", "the group does not list this instance yet")

    listening = request.listening
    has_launch_hook = False
    if listening.lifecycle:
        termination_hooks, _ = discovery.hooks(launch=False, patterns=listening.terminate_hooks, deadline=deadline)
        if termination_hooks:
            return True
        launch_hooks, _ = discovery.hooks(launch=True, patterns=listening.hooks, deadline=deadline)
        has_launch_hook = bool(launch_hooks)

    # A launch hook and `on_service` come again only after a stay in the warm pool.
    if not has_launch_hook and not request.watch.on_service:
        return False
    return discovery.returns_to_pool(deadline)
