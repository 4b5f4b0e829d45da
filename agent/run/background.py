"""The runner's threads, beside the steps. They only prepare: whoever needs a result tries again, and reports."""

from __future__ import annotations

import contextlib
from typing import Callable

from agent.aws import imds
from agent.deadline import Deadline
from agent.errors import AgentError, Stopped
from agent.logs import log
from agent.promise import bounds
from agent.promise.phases import LAUNCH_HOOK, ON_BOOT
from agent.promise.record import RUNNING
from agent.run.follow_up import ask_group, keep_watcher
from agent.signals.delivery import load_clients
from agent.signals.discovery import Discovery
from agent.signals.heartbeats import Heartbeats
from agent.state.run import Run

SUPERVISE_SECONDS = 1
RENEW_SECONDS = 4  # a shutdown waits for it
CONFIG_SECONDS = 5  # a config that is slow to come must not let the hook time out


class Background:
    def __init__(self, run: Run, discovery: Discovery) -> None:
        self._run, self._discovery = run, discovery
        self._guard = run.machine.guard(run.record.phase)
        self._running = run.machine.deadline()
        self._late_imds = run.machine.deadline(bounds.IMDS)
        # On the way out of a warm pool, the launch hook's timer is already running during `on_boot`.
        self._hook = run.phase.hook or (LAUNCH_HOOK if run.record.phase == ON_BOOT and run.request.watch.group else "")
        self._heartbeats = Heartbeats(run, discovery, self._hook)
        self._is_loaded = self._is_guarded = False
        self.configured = False  # the config has said who listens, or never will

    def start(self) -> None:
        for work in (self._supervise, self._hold_hooks, self._load):
            self._in_background(work)

    def stop(self) -> None:
        self._running.cancel(Stopped("stopped", "the run is over"))

    def renew_hooks(self) -> None:
        self._heartbeats.renew(self._run.machine.deadline(RENEW_SECONDS))

    def identify(self, deadline: Deadline) -> AgentError | None:
        """Save who we are. Returns what went wrong, if IMDS does not say."""
        if self._run.phase.needs_imds and not imds.is_disabled():
            seconds = max(1, min(deadline.remaining(), self._late_imds.remaining()))
            try:
                identity = self._discovery.aws.instance.identity(self._run.machine.deadline(seconds), fresh=True)
            except AgentError as error:
                return error
            self._run.identify(identity.id)
        return None

    def wait_until_guarded(self) -> None:
        """Until neither we nor the guard need anything more that a command could break."""
        if not self._is_guarded:
            self._run.clock.wait(lambda: self._is_loaded, bounds.LOAD)
            if not self._guard.wait_until_there(loaded=True):
                warning = "the guard did not start, so a kill of the runner would not be signalled"
                self._run.warn(warning)
                log.warning("unguarded", detail=warning)
            self._is_guarded = True

    def _in_background(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except Exception:
                log.debug("background_error", exc_info=True)

        self._run.machine.in_background(guarded)

    def _supervise(self) -> None:
        run = self._run
        while run.record.owes and not self._running.stopped():
            self._running.sleep(SUPERVISE_SECONDS)
            if run.record.owes:
                with contextlib.suppress(OSError):
                    run.machine.repair()
                    run.lock.keep()
                self._guard.ensure()
                # A quick delivery ends by asking whether a watcher is needed after all.
                if run.record.state == RUNNING or run.elapsed() > run.record.seconds + bounds.CALL:
                    keep_watcher(run.machine, run.record, run.request)

    def _hold_hooks(self) -> None:
        run, discovery = self._run, self._discovery
        if self._hook and not imds.is_disabled():
            discovery.target(self._running)  # first, so that it is known whenever the identity is
        self.identify(self._running)
        if not self._hook or imds.is_disabled():
            return
        with contextlib.suppress(AgentError):
            discovery.aws.instance.keys(self._running.at_most(3))
        if run.phase.hook == LAUNCH_HOOK:
            with contextlib.suppress(RuntimeError):  # with no thread to spare, the signal looks for itself
                self._in_background(self._find_stack)
        run.clock.wait(lambda: self.configured, CONFIG_SECONDS)
        self._heartbeats.keep_up(self._running, lambda: self.configured, lambda: ask_group(run, discovery))

    def _find_stack(self) -> None:
        self._run.clock.wait(lambda: self.configured, 1)
        listening = self._run.request.listening
        if listening.cloudformation and not (listening.stack and listening.resource):
            with contextlib.suppress(AgentError):
                self._discovery.stack(self._running.at_most(bounds.CALL))

    def _load(self) -> None:
        run = self._run
        try:
            run.clock.wait(lambda: run.record.instance_id, 0.2)  # clients for the right region need not be made again
            load_clients(self._discovery, run.record.phase, run.request)
            run.clock.wait(lambda: self.configured, self._running.remaining())
            load_clients(self._discovery, run.record.phase, run.request)
        finally:
            self._is_loaded = True
