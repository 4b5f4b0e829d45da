"""The last look before a health report removes the instance: at the check, at the instance, and at its group."""

from __future__ import annotations

from agent.aws.instance import read_notice
from agent.deadline import Deadline
from agent.errors import AgentError, Denied, Stopped, Transient
from agent.logs import log
from agent.promise import bounds, turns
from agent.promise.delivery import Answer
from agent.promise.group import GroupState
from agent.promise.group_description import GroupDescription
from agent.promise.health import GROUP_UNSEEN, WITHDRAWN, launch_seconds, why_withdraw
from agent.promise.life import Notice
from agent.promise.phases import LAUNCH
from agent.promise.record import NOT_NEEDED, PENDING
from agent.signals.discovery import Discovery
from agent.signals.listener import Surroundings
from agent.state.health import keep_trials, recall_trials, with_renewed_values
from agent.state.run import Run
from agent.state.warning import warn

# The first and the longest pause between two looks at a group that can spare no one, in seconds.
_FIRST_PAUSE = 10
_LONGEST_PAUSE = 300
_LEAST_PAUSE = 0.1
_BOOT_SECONDS = 300  # A new instance's launch may begin this long after the group has put it in service.


class LastLook:
    """Each public method returns an answer that spares the instance for now, or None if it has no objection."""

    def __init__(self, run: Run, discovery: Discovery, surroundings: Surroundings) -> None:
        self._run = run
        self._machine = run.machine
        self._discovery = discovery
        self._surroundings = surroundings
        self._launch_store = surroundings.store(LAUNCH)
        self._settings = run.request.watch.health or {}
        self._why_held = ""
        self._look_due_at: float | None = None
        self._looks_during_shortage = 0
        self._lookups_failing_since: float | None = None

    def between_looks(self) -> Answer | None:
        """While the instance is held, the check goes on and AWS is left alone. One pass withdraws the report."""
        if self._look_due_at is None or self._run.clock.now() >= self._look_due_at:
            return None
        return self._check() or self._held()

    def at_instance(self, state: GroupState) -> Answer | None:
        """One outage can fail both the check and the call that reports it, and the application may recover first."""
        # The check is made even if its values could not be renewed, as one pass is enough to withdraw the report.
        lookup_objection = self._look_values_up()
        objection = self._check() or lookup_objection
        if objection:
            return objection

        target, spot = read_notice(self._discovery.aws.imds, self._machine.deadline(bounds.CALL), with_spot=True)
        notice = Notice(self._machine.boot_id(), self._machine.wall_time(), target, spot)
        why_withdrawn = why_withdraw(self._run.record, self._surroundings.records(), notice, state)
        if why_withdrawn:
            return Answer(NOT_NEEDED, WITHDRAWN + why_withdrawn)
        return None

    def at_group(self, deadline: Deadline) -> Answer | None:
        try:
            group = self._discovery.describe_group(deadline)
        except Denied:
            warn(self._run, "health_unlimited", GROUP_UNSEEN)
            return None
        if not group:
            return Answer(PENDING, "the group could not be found", bounds.DELIVERY)

        # The instances take turns by AWS's clock, as their own may differ.
        described_at = group.described_at or self._machine.wall_time()
        hold = turns.hold_of(group, self._discovery.instance_id(deadline), described_at, self._on_trial(group))
        if not hold:
            return None

        self._why_held = hold.why
        self._look_due_at = self._run.clock.now() + self._seconds_to_next_look(hold)
        return self._held()

    def _check(self) -> Answer | None:
        problem = self._surroundings.check_health(with_renewed_values(self._launch_store, self._settings))
        if problem is None:
            return Answer(PENDING, "the check could not be made again", bounds.DELIVERY)
        if not problem:  # An empty string means that the check passed.
            return Answer(NOT_NEEDED, f"{WITHDRAWN}the check passes again")
        return None

    def _look_values_up(self) -> Answer | None:
        """A lookup that keeps failing must not keep a dead host, so in the end the known values have to do."""
        deadline = self._machine.deadline(bounds.SLOW_CALL)
        try:
            self._surroundings.renew_health_values(self._run.request, self._discovery.aws, deadline)
        except AgentError as error:
            now = self._run.clock.now()
            if self._lookups_failing_since is None:
                self._lookups_failing_since = now
                log.warning("health_lookup_failed", error=error.message)
            may_recover = isinstance(error, (Transient, Stopped))
            if may_recover and now < self._lookups_failing_since + bounds.HEALTH_LOOKUPS:
                detail = f"the check's values could not be looked up again: {error.message}"
                return Answer(PENDING, detail, bounds.DELIVERY)
        else:
            self._lookups_failing_since = None
        return None

    def _on_trial(self, group: GroupDescription) -> list[str]:
        """Return the instances that the group has put in service before their launch can be known to have succeeded."""
        launch = self._surroundings.records().get(LAUNCH)
        has_launch_hook = launch is not None and launch.has_told("lifecycle")
        if has_launch_hook:
            return []

        now = self._run.clock.now()
        new_end = now + _BOOT_SECONDS + launch_seconds(self._settings)
        ends = turns.trial_ends(recall_trials(self._launch_store, now), group, new_end)
        keep_trials(self._launch_store, ends, valid_until=new_end)
        return turns.still_on_trial(ends, now)

    def _seconds_to_next_look(self, hold: turns.Hold) -> float:
        jitter = self._machine.jitter()
        if hold.turn_in is None:
            self._looks_during_shortage += 1
            return bounds.backoff(self._looks_during_shortage, _FIRST_PAUSE, _LONGEST_PAUSE, jitter)

        # A slow check comes before each look, and would make it miss every turn. So the next begins that much sooner.
        lateness = 0.0
        if self._look_due_at is not None:
            lateness = (self._run.clock.now() - self._look_due_at) % bounds.TURN
        return hold.turn_in + jitter * bounds.TURN_OPEN / 2 - lateness

    def _held(self) -> Answer:
        assert self._look_due_at is not None
        until_look = self._look_due_at - self._run.clock.now()
        pause = max(_LEAST_PAUSE, min(until_look, self._settings["every"]))
        return Answer(PENDING, f"not marked yet: {self._why_held}", bounds.DELIVERY, refused=True, pause=pause)
