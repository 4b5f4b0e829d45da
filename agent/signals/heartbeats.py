"""Keeps our lifecycle hooks open while a run works. Nothing that goes wrong here disturbs the steps."""

from __future__ import annotations

import math
from typing import Callable

from agent.deadline import Deadline
from agent.errors import AgentError, Throttled, Transient
from agent.logs import log
from agent.promise import bounds
from agent.promise.pace import heartbeat_pause, needs_heartbeats
from agent.promise.phases import LAUNCH, LAUNCH_HOOK
from agent.signals.discovery import Discovery, Hook
from agent.signals.lifecycle import warn_about_hooks
from agent.state.run import Run

THROTTLED_PAUSE = 1  # short, as `Discovery.call` keeps a longer one of its own


class Heartbeats:
    def __init__(self, run: Run, discovery: Discovery, kind: str) -> None:
        self._run, self._discovery, self._is_launch = run, discovery, kind == LAUNCH_HOOK
        self._due_at: dict[str, float] = {}
        self._shortest = math.inf  # of our hooks' timeouts

    def keep_up(self, running: Deadline, is_configured: Callable[[], bool], after_first: Callable[[], None]) -> None:
        """Until the hooks need no more. `after_first` is for lookups that must not delay a heartbeat."""
        run, discovery = self._run, self._discovery
        misses, has_looked = 0, False
        while not running.stopped() and run.request.listening.lifecycle and self._is_needed():
            is_final = is_configured()  # until then, the config may yet claim another hook
            first, longest = 2.0, 60.0 if is_final and not discovery.seems_in_group() else bounds.CALL
            try:
                group = discovery.group(running.at_most(bounds.CALL))
                ours, others = self._hooks(running) if group else ([], [])
                for hook in ours:
                    self._send_if_due(hook, running)
                if group and not is_final:
                    self._ask_for_watcher(running)
                if group and is_final and not has_looked:
                    has_looked = True
                    if self._is_launch:
                        warn_about_hooks(run, ours, others)
                    after_first()
                    if not ours:
                        return
                if ours:
                    misses, pause = 0, min(self._due_at[hook.name] for hook in ours) - run.clock.now()
                    running.sleep(pause if is_final else min(pause, bounds.CALL))
                    continue
            except AgentError as error:
                is_news = misses == 0 and discovery.seems_in_group() and not running.stopped()
                (log.warning if is_news else log.debug)("heartbeat_failed", error=error.message)
                first, longest = (0.2, bounds.CALL) if isinstance(error, Transient) else (2, 10)
                if isinstance(error, Throttled):
                    longest = THROTTLED_PAUSE
            misses += 1
            running.sleep(bounds.backoff(misses, first, longest, run.machine.jitter()))

    def renew(self, deadline: Deadline) -> None:
        """Before a reboot, which then has the whole of each hook's timeout."""
        for name in list(self._due_at):
            try:
                self._insist(name, deadline)
            except AgentError as error:
                log.warning("heartbeat_failed", error=error.message)

    def _ask_for_watcher(self, running: Deadline) -> None:
        """The config is final only once cloud-init has ended. A scale-in before that opens a hook of ours too."""
        run = self._run
        if run.record.phase != LAUNCH:
            return
        patterns = run.request.listening.terminate_hooks
        ours, _others = self._discovery.hooks(False, patterns, running.at_most(bounds.CALL))
        if ours:
            run.watch(group=True)

    def _insist(self, hook: str, deadline: Deadline) -> bool:
        while deadline.remaining() > 1.5 * THROTTLED_PAUSE:
            try:
                return self._discovery.heartbeat(hook, deadline)
            except Throttled:
                deadline.sleep(THROTTLED_PAUSE)
        return self._discovery.heartbeat(hook, deadline)

    def _hooks(self, running: Deadline) -> tuple[list[Hook], list[Hook]]:
        listening = self._run.request.listening
        patterns = listening.hooks if self._is_launch else listening.terminate_hooks
        return self._discovery.hooks(self._is_launch, patterns, running.at_most(bounds.CALL))

    def _send_if_due(self, hook: Hook, running: Deadline) -> None:
        now, pause = self._run.clock.now(), heartbeat_pause(hook.timeout, self._run.machine.jitter())
        if hook.name not in self._due_at:
            self._shortest = min(self._shortest, hook.timeout)
            self._due_at[hook.name] = now + pause - self._timer_age(running)
        if self._due_at[hook.name] <= now:
            self._discovery.heartbeat(hook.name, running.at_most(bounds.CALL))
            self._due_at[hook.name] = now + pause

    def _timer_age(self, running: Deadline) -> float:
        """The longest that a hook can have been open. Only a launch's has a known start: the instance's own."""
        record = self._run.record
        started = self._discovery.aws.instance.identity(running.at_most(bounds.CALL)).pending_time
        age = self._run.machine.wall_time() - started if started else -1
        return age if record.phase == LAUNCH and record.boots == 1 and age >= 0 else math.inf

    def _is_needed(self) -> bool:
        answer = self._run.record.signal("lifecycle")
        return not answer or (answer.open and needs_heartbeats(self._shortest, bool(answer.detail)))
