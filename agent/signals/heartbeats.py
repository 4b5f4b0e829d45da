"""Keeps our lifecycle hooks open while a run works. Nothing that goes wrong here disturbs the steps."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple

from agent.deadline import Deadline
from agent.errors import AgentError, Throttled, Transient
from agent.logs import log
from agent.promise import bounds
from agent.promise.pace import heartbeat_pause, needs_heartbeats
from agent.promise.phases import LAUNCH, LAUNCH_HOOK
from agent.signals.discovery import Discovery, Hook
from agent.signals.lifecycle import warn_about_hooks
from agent.signals.report import warn_of_unanswered_hooks
from agent.state.run import Run

THROTTLED_PAUSE = 1  # This is short, as `Discovery.call` keeps a longer pause of its own.


class _Backoff(NamedTuple):
    first: float
    longest: float


# The pause after a round that found no hook to keep open depends on why it found none.
_HOOK_MAY_COME = _Backoff(2, bounds.CALL)
_NO_SIGN_OF_GROUP = _Backoff(2, 60)
_AFTER_THROTTLE = _Backoff(0.2, THROTTLED_PAUSE)
_AFTER_TRANSIENT_ERROR = _Backoff(0.2, bounds.CALL)
_AFTER_LASTING_ERROR = _Backoff(2, 10)


class Heartbeats:
    def __init__(self, run: Run, discovery: Discovery, kind: str) -> None:
        self._run = run
        self._discovery = discovery
        self._is_launch = kind == LAUNCH_HOOK
        self._due_at: dict[str, float] = {}
        self._shortest_timeout = math.inf
        self._misses = 0  # This counts the rounds in a row that failed, or found no hook of ours.
        self._are_hooks_final = False  # The group's hooks have been matched against the final config.

    def keep_up(self, running: Deadline, is_configured: Callable[[], bool], after_first: Callable[[], None]) -> None:
        """Send heartbeats until the hooks need no more. `after_first` is for lookups that must not delay the first."""
        while not running.stopped() and self._is_needed():
            # Until the config is final, it may yet claim another hook.
            is_config_final = is_configured()
            backoff = _HOOK_MAY_COME
            if is_config_final and not self._discovery.seems_in_group():
                backoff = _NO_SIGN_OF_GROUP

            were_hooks_final = self._are_hooks_final
            try:
                ours = self._do_round(running, is_config_final, after_first)
            except AgentError as error:
                self._log_failure(error, running)
                self._back_off(_backoff_after(error), running)
                continue

            have_just_become_final = self._are_hooks_final and not were_hooks_final
            if ours:
                self._sleep_until_due(ours, is_config_final, running)
            elif have_just_become_final:
                return  # The group has no hook of ours, and the config can claim no more.
            else:
                self._back_off(backoff, running)

    def renew(self, deadline: Deadline) -> None:
        """Send each hook a heartbeat before a reboot, which then has the whole of each timeout."""
        for name in list(self._due_at):
            try:
                self._send_despite_throttling(name, deadline)
            except AgentError as error:
                log.warning("heartbeat_failed", error=error.message)

    def _is_needed(self) -> bool:
        if not self._run.request.listening.lifecycle:
            return False

        signal = self._run.record.signal("lifecycle")
        if not signal:
            return True
        was_tried = bool(signal.detail)
        return signal.open and needs_heartbeats(self._shortest_timeout, was_tried)

    def _do_round(self, running: Deadline, is_config_final: bool, after_first: Callable[[], None]) -> list[Hook]:
        """Send the heartbeats that are due, and return the hooks that are kept open."""
        group = self._discovery.group(running.at_most(bounds.CALL))
        if not group:
            return []

        patterns = self._run.request.listening.hook_patterns(self._is_launch)
        hooks = self._discovery.hooks(self._is_launch, patterns, running.at_most(bounds.CALL))
        kept_open = hooks.ours
        if self._run.record.report_only:
            # The warning is early, as the hook may time out before there is a verdict.
            warn_of_unanswered_hooks(self._run, hooks.ours)
            kept_open = []
        for hook in kept_open:
            self._send_if_due(hook, running)

        if not is_config_final:
            self._ask_for_watcher(running)
        elif not self._are_hooks_final:
            self._are_hooks_final = True
            if self._is_launch:
                warn_about_hooks(self._run, hooks)
            after_first()
        return kept_open

    def _ask_for_watcher(self, running: Deadline) -> None:
        """The config is final only once cloud-init has ended. A scale-in before that opens a hook of ours too."""
        if self._run.record.phase != LAUNCH:
            return

        patterns = self._run.request.listening.terminate_hooks
        termination_hooks = self._discovery.hooks(
            launch=False, patterns=patterns, deadline=running.at_most(bounds.CALL)
        )
        if termination_hooks.ours:
            self._run.watch(group=True)

    def _send_if_due(self, hook: Hook, running: Deadline) -> None:
        now = self._run.clock.now()
        pause = heartbeat_pause(hook.timeout, self._run.machine.jitter())

        if hook.name not in self._due_at:
            self._shortest_timeout = min(self._shortest_timeout, hook.timeout)
            # The hook's timeout has run since it opened. If that time is unknown, a heartbeat is due at once.
            time_open = self._longest_time_open(running)
            self._due_at[hook.name] = now + pause - time_open

        if self._due_at[hook.name] <= now:
            self._discovery.heartbeat(hook.name, running.at_most(bounds.CALL))
            self._due_at[hook.name] = now + pause

    def _longest_time_open(self, running: Deadline) -> float:
        """Return how long a hook can have been open. Only a launch's hook has a known start: the instance's own."""
        record = self._run.record
        started_at = self._discovery.aws.instance.identity(running.at_most(bounds.CALL)).pending_time
        if not started_at or record.phase != LAUNCH or record.boots != 1:
            return math.inf

        age = self._run.machine.wall_time() - started_at
        if age < 0:  # The clock is wrong.
            return math.inf
        return age

    def _send_despite_throttling(self, hook: str, deadline: Deadline) -> None:
        # A throttled try is repeated only while there is time for the pause and for another call.
        while deadline.remaining() > 1.5 * THROTTLED_PAUSE:
            try:
                self._discovery.heartbeat(hook, deadline)
                return
            except Throttled:
                deadline.sleep(THROTTLED_PAUSE)
        self._discovery.heartbeat(hook, deadline)

    def _sleep_until_due(self, hooks: list[Hook], is_config_final: bool, running: Deadline) -> None:
        self._misses = 0
        next_due_at = min(self._due_at[hook.name] for hook in hooks)
        pause = next_due_at - self._run.clock.now()
        if not is_config_final:
            pause = min(pause, bounds.CALL)
        running.sleep(pause)

    def _back_off(self, backoff: _Backoff, running: Deadline) -> None:
        self._misses += 1
        running.sleep(bounds.backoff(self._misses, backoff.first, backoff.longest, self._run.machine.jitter()))

    def _log_failure(self, error: AgentError, running: Deadline) -> None:
        is_news = self._misses == 0 and self._discovery.seems_in_group() and not running.stopped()
        if is_news:
            log.warning("heartbeat_failed", error=error.message)
        else:
            log.debug("heartbeat_failed", error=error.message)


def _backoff_after(error: AgentError) -> _Backoff:
    if isinstance(error, Throttled):
        return _AFTER_THROTTLE
    if isinstance(error, Transient):
        return _AFTER_TRANSIENT_ERROR
    return _AFTER_LASTING_ERROR
