"""Finds out where the group is taking the instance, as late as can be: the steps and the signals must agree."""

from __future__ import annotations

import math

from agent.aws import imds
from agent.backoff import attempts
from agent.deadline import Deadline
from agent.engine.limits import Limits
from agent.errors import AgentError, Denied
from agent.promise import bounds
from agent.promise.group import Sighting, Target, destination, state_of, target_of
from agent.promise.life import is_pooled
from agent.promise.phases import LAUNCH_HOOK
from agent.signals.discovery import Discovery
from agent.state.run import Run

FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 5


class Destination:
    """Its private methods give a target state in IMDS's words: empty outside a group, and None while unknown."""

    def __init__(self, run: Run, discovery: Discovery, limits: Limits) -> None:
        self._run = run
        self._discovery = discovery
        self._limits = limits
        self._asked_since = run.clock.now()  # The group is asked from now on, beside the steps.
        self._seen = Sighting(None)
        self._is_in_no_group = False

    def learn(self, *, patient: bool) -> Target:
        """Find the destination, and store it. Unless `patient`, there is one try."""
        run = self._run
        if run.phase.hook != LAUNCH_HOOK or imds.is_disabled():
            return Target.NONE

        patience = self._limits.deadline.at_most(bounds.DESTINATION if patient else 0)
        target_state = self._ask_until_known(patience)
        self._is_in_no_group = target_state == ""
        target = target_of(target_state)
        if target_state is None or target is Target.TERMINATED:
            return target

        # Once `on_service` may have been skipped for the pool, only a run of its own can make up for that.
        if is_pooled(run.record):
            return Target.POOL

        if target is Target.POOL:  # This is stored before CONTINUE, after which the group may stop the instance.
            run.watch(group=True)
        run.head_for(target_state)
        return target_of(run.record.target)

    def _ask_until_known(self, patience: Deadline) -> str | None:
        jitter = self._run.machine.jitter
        for _ in attempts(patience, first=FIRST_PAUSE_SECONDS, longest=LONGEST_PAUSE_SECONDS, jitter=jitter):
            target_state = self._ask()
            if target_state is not None:
                return target_state
        # The group has had all the time that it will get.
        return destination(self._seen._replace(asked_for=math.inf))

    def _ask(self) -> str | None:
        """Ask IMDS for the target state, then for the tags, and then the group, until one of them settles it."""
        discovery = self._discovery
        deadline = self._run.machine.deadline(bounds.CALL)
        asked_for = self._run.clock.now() - self._asked_since

        imds_answer = discovery.target(deadline)
        last_target = discovery.last_target()
        if last_target:
            return last_target
        if self._is_in_no_group:
            return ""

        age = self._seen.age
        if imds_answer == "":
            age = max(asked_for, self._instance_age(deadline))
        self._seen = Sighting(discovery.last_target(), tagged=discovery.is_tagged(deadline), age=age)
        target_state = destination(self._seen)
        if target_state is not None:
            return target_state

        self._seen = self._seen._replace(asked_for=asked_for)
        self._ask_group()
        return destination(self._seen)

    def _ask_group(self) -> None:
        try:
            _, lifecycle_state = self._discovery.membership(self._run.machine.deadline(bounds.CALL))
        except Denied as error:
            if error.code == "imds_unreachable":  # IMDS is turned off, so waiting would not help.
                raise
            self._seen = self._seen._replace(denied=True)
        except AgentError:
            pass  # The state stays unknown.
        else:
            self._seen = self._seen._replace(state=state_of(lifecycle_state))

    def _instance_age(self, deadline: Deadline) -> float:
        """In seconds, or zero if it is not known."""
        try:
            started_at = self._discovery.aws.instance.identity(deadline).pending_time
        except AgentError:
            return 0
        if not started_at:
            return 0
        return self._run.machine.wall_time() - started_at
