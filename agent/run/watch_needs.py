"""Learns whether the instance's group gives a watcher anything to do, and stores that in the launch's request."""

from __future__ import annotations

import contextlib

from agent.aws.instance import is_spot
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.promise import bounds
from agent.promise.life import is_pooled
from agent.promise.phases import LAUNCH
from agent.promise.record import RUNNING
from agent.signals.discovery import Discovery
from agent.state.request import Request
from agent.state.run import Run

_IMDS_SECONDS = 1


def learn_watch_needs(run: Run, discovery: Discovery) -> None:
    """A launch calls this beside its steps, and again after its verdict."""
    if run.record.phase != LAUNCH:
        return
    if is_pooled(run.record):  # It has asked for a watcher already.
        return
    if not _may_be_in_group(run, discovery):
        return

    _watch_if_spot(run, discovery)
    _watch_if_group_calls_again(run, discovery)


def _may_be_in_group(run: Run, discovery: Discovery) -> bool:
    if discovery.seems_in_group():
        return True
    # After a silent verdict no listener has looked for the group, so IMDS is asked here.
    if run.record.is_silent and run.record.instance_id and not run.request.watch.needed:
        target_state = discovery.target(run.machine.deadline(bounds.CALL))
        imds_is_silent = target_state is None
        return imds_is_silent or bool(target_state)
    return False


def _watch_if_spot(run: Run, discovery: Discovery) -> None:
    """The group is not asked for its balancers until a notice comes: that saves a call, and it may get one later."""
    if not run.request.listening.load_balancer or run.record.report_only:
        return
    with contextlib.suppress(AgentError):
        run.watch(spot=is_spot(discovery.aws.imds, run.machine.deadline(_IMDS_SECONDS)))


def _watch_if_group_calls_again(run: Run, discovery: Discovery) -> None:
    """A group that never answers gets a watcher too: an idle one costs less than a hook that times out."""
    if not discovery.knows_if_group_calls_again:
        with contextlib.suppress(AgentError):
            answer = _group_calls_again(run.request, discovery, run.machine.deadline(bounds.CALL))
            discovery.note_calls_again(answer)

    can_ask_after_verdict = run.record.state == RUNNING
    if not discovery.knows_if_group_calls_again and can_ask_after_verdict:
        return

    # Another thread may have stored the pool as the destination meanwhile.
    run.watch(group=discovery.group_may_call_again or is_pooled(run.record))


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
    settings = discovery.group_settings(deadline)
    return settings is not None and bool(settings.return_state)
