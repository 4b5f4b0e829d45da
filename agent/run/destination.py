"""Finds out where the group is taking the instance, as late as can be: the steps and the signals must agree."""

from __future__ import annotations

import contextlib
import itertools
import math

from agent.aws import imds
from agent.deadline import Deadline
from agent.engine.limits import Limits
from agent.errors import AgentError, Denied
from agent.promise import bounds
from agent.promise.group import Sighting, Target, destination, state_of, target_of
from agent.promise.life import is_pooled
from agent.promise.phases import LAUNCH_HOOK
from agent.signals.discovery import Discovery
from agent.state.run import Run


class Destination:
    def __init__(self, run: Run, discovery: Discovery, limits: Limits) -> None:
        self._run, self._discovery, self._limits = run, discovery, limits
        self._began = run.clock.now()  # the group is asked from now on, beside the steps
        self._seen = Sighting(None)
        self._is_alone = False

    def learn(self, *, patient: bool) -> Target:
        run = self._run
        if run.phase.hook != LAUNCH_HOOK or imds.is_disabled():
            return Target.NONE
        found = self._ask(self._limits.deadline.at_most(bounds.DESTINATION if patient else 0))
        target, self._is_alone = target_of(found), found == ""
        if found is None or target is Target.TERMINATED:
            return target
        # Once `on_service` may have been skipped for the pool, only a run of its own can make up for that.
        if not is_pooled(run.record):
            if target is Target.POOL:  # stored before CONTINUE, after which the group may stop us at any moment
                run.watch(group=True)
            run.head_for(found)
        return target_of(run.record.target)

    def _ask(self, patience: Deadline) -> str | None:
        """Unknown is asked again."""
        tries = itertools.count(1)
        while (found := self._look()) is None:
            patience.sleep(bounds.backoff(next(tries), 0.5, 5, self._run.machine.jitter()))
            if patience.stopped():  # the group has had all the time that it will get
                return destination(self._seen._replace(asked_for=math.inf))
        return found

    def _look(self) -> str | None:
        discovery, deadline = self._discovery, self._run.machine.deadline(bounds.CALL)
        asked_for, fresh = self._run.clock.now() - self._began, discovery.target(deadline)
        if discovery.last_target() or self._is_alone:
            return discovery.last_target() or ""
        age = max(asked_for, self._age(deadline)) if fresh == "" else self._seen.age
        self._seen = Sighting(discovery.last_target(), tagged=discovery.is_tagged(deadline), age=age)
        if (found := destination(self._seen)) is not None:
            return found
        self._seen = self._seen._replace(asked_for=asked_for)
        try:
            state = state_of(discovery.membership(self._run.machine.deadline(bounds.CALL))[1])
            self._seen = self._seen._replace(state=state)
        except Denied as error:
            if error.code == "imds_unreachable":  # it is turned off, so waiting would not help
                raise
            self._seen = self._seen._replace(denied=True)
        except AgentError:
            pass
        return destination(self._seen)

    def _age(self, deadline: Deadline) -> float:
        with contextlib.suppress(AgentError):
            if started := self._discovery.aws.instance.identity(deadline).pending_time:
                return self._run.machine.wall_time() - started
        return 0
