"""Finds out where the group is taking the instance, as late as can be: the steps and the signals must agree."""

from __future__ import annotations

import contextlib
import itertools

from agent.aws import imds
from agent.deadline import Deadline
from agent.engine.limits import Limits
from agent.errors import AgentError, Denied
from agent.promise import bounds
from agent.promise.group import GroupState, Sighting, Target, destination, state_of, target_of
from agent.promise.phases import LAUNCH_HOOK
from agent.signals.discovery import Discovery
from agent.state.run import Run


def learn_destination(run: Run, discovery: Discovery, limits: Limits, *, patient: bool) -> Target:
    """Unknown is asked again, if `patient`, for as long as the run has time."""
    if run.phase.hook != LAUNCH_HOOK or imds.is_disabled():
        return Target.NONE
    began, seen = run.clock.now(), Sighting(None)
    patience = limits.deadline.at_most(bounds.DESTINATION if patient else 0)
    tries = itertools.count(1)
    while True:
        seen = _sighting(run, discovery, seen._replace(asked_for=run.clock.now() - began))
        if (found := destination(seen)) is not None:
            break
        patience.sleep(bounds.backoff(next(tries), 0.5, 5, run.machine.jitter()))
        if patience.stopped():
            return Target.UNKNOWN
    target = target_of(found)
    if target is Target.TERMINATED:
        return target
    # Once `on_service` may have been skipped for the pool, only a run of its own can make up for that.
    if target_of(run.record.target) is not Target.POOL:
        if target is Target.POOL:  # stored before CONTINUE, after which the group may stop us at any moment
            run.watch(group=True)
        run.head_for(found)
    return target_of(run.record.target)


def _sighting(run: Run, discovery: Discovery, before: Sighting) -> Sighting:
    deadline = run.machine.deadline(bounds.CALL)
    fresh = discovery.target(deadline)
    seen = before._replace(target=discovery.last_target(), state=GroupState.UNKNOWN, denied=False)
    if fresh == "":
        seen = seen._replace(age=max(before.asked_for, _age(run, discovery, deadline)))
    if seen.target:
        return seen
    seen = seen._replace(tagged=discovery.is_tagged(deadline))
    try:
        return seen._replace(state=state_of(discovery.membership(run.machine.deadline(bounds.CALL))[1]))
    except Denied as error:
        if error.code == "imds_unreachable":  # it is turned off, so waiting would not help
            raise
        return seen._replace(denied=True)
    except AgentError:
        return seen


def _age(run: Run, discovery: Discovery, deadline: Deadline) -> float:
    with contextlib.suppress(AgentError):
        if started := discovery.aws.instance.identity(deadline).pending_time:
            return run.machine.wall_time() - started
    return 0
