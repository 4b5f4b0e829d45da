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
RENEW_SECONDS = 4  # For the last heartbeat before a reboot. The shutdown waits for it.
KEYS_SECONDS = 3  # For the role's credentials, which are saved in case IMDS dies.
LEAST_IMDS_SECONDS = 1  # IMDS is given this long even after the run's deadline.
# How long each thread waits for a fact before it goes on without.
HEARTBEAT_CONFIG_WAIT_SECONDS = 5  # A config that is slow to come must not let the hook time out.
STACK_CONFIG_WAIT_SECONDS = 1
REGION_WAIT_SECONDS = 0.2


class Background:
    def __init__(self, run: Run, discovery: Discovery) -> None:
        self._run = run
        self._discovery = discovery
        self._guard = run.machine.guard(run.record.phase)
        self._lifetime = run.machine.deadline()  # This is cancelled when the run is over.
        self._imds_deadline = run.machine.deadline(bounds.IMDS)
        self._hook = _hook_to_keep_open(run)
        self._heartbeats = Heartbeats(run, discovery, self._hook)
        self._is_configured = False
        self._are_clients_loaded = False
        self._has_awaited_guard = False

    def start(self) -> None:
        self._start_thread(self._supervise)
        self._start_thread(self._keep_hooks_open)
        self._start_thread(self._load_clients)

    def stop(self) -> None:
        self._lifetime.cancel(Stopped("stopped", "the run is over"))

    def note_configured(self) -> None:
        """Let the threads go on: the config's listeners are stored, or it could not be read."""
        self._is_configured = True

    def renew_hooks(self) -> None:
        self._heartbeats.renew(self._run.machine.deadline(RENEW_SECONDS))

    def identify(self, deadline: Deadline) -> AgentError | None:
        """Store the instance's id. Return what went wrong, if IMDS does not say."""
        if not self._run.phase.needs_imds or imds.is_disabled():
            return None

        seconds_left = min(deadline.remaining(), self._imds_deadline.remaining())
        patience = self._run.machine.deadline(max(LEAST_IMDS_SECONDS, seconds_left))
        try:
            identity = self._discovery.aws.instance.identity(patience, fresh=True)
        except AgentError as error:
            return error
        self._run.identify(identity.id)
        return None

    def wait_until_guarded(self) -> None:
        """Wait until the runner and the guard have loaded their AWS clients, as a command may delete those packages."""
        if self._has_awaited_guard:
            return
        self._run.clock.wait(lambda: self._are_clients_loaded, bounds.LOAD)
        is_guarded = self._guard.wait_until_running(loaded=True)
        if not is_guarded:
            warning = "the guard did not start, so a kill of the runner would not be signalled"
            self._run.warn(warning)
            log.warning("unguarded", detail=warning)
        self._has_awaited_guard = True

    def _start_thread(self, work: Callable[[], None]) -> None:
        def work_and_log_errors() -> None:
            try:
                work()
            except Exception:
                log.debug("background_error", exc_info=True)

        self._run.machine.in_background(work_and_log_errors)

    def _wait_for_config(self, seconds: float) -> None:
        self._run.clock.wait(lambda: self._is_configured, seconds)

    def _supervise(self) -> None:
        """Keep the run's lock, its guard and the watcher in place, for as long as anything is owed."""
        run = self._run
        while run.record.owes and not self._lifetime.stopped():
            self._lifetime.sleep(SUPERVISE_SECONDS)
            if not run.record.owes:
                return

            with contextlib.suppress(OSError):
                run.machine.repair()
                run.lock.keep()
            self._guard.ensure()

            # Just after the verdict, `Runner.finish` decides whether a watcher is needed, so none is started here.
            if not _has_fresh_verdict(run):
                keep_watcher(run.machine, run.record, run.request)

    def _keep_hooks_open(self) -> None:
        """Save what a signal needs of IMDS, find the listeners, and send heartbeats."""
        run = self._run
        discovery = self._discovery
        if not self._hook or imds.is_disabled():
            self.identify(self._lifetime)
            return

        # Each of these three calls stores its answer. The target is first, so that it is known whenever the id is.
        discovery.target(self._lifetime)
        self.identify(self._lifetime)
        with contextlib.suppress(AgentError):
            discovery.aws.instance.keys(self._lifetime.at_most(KEYS_SECONDS))

        if run.phase.hook == LAUNCH_HOOK:
            with contextlib.suppress(RuntimeError):  # With no thread to spare, the signal finds the stack itself.
                self._start_thread(self._find_stack)

        self._wait_for_config(HEARTBEAT_CONFIG_WAIT_SECONDS)
        self._heartbeats.keep_up(
            self._lifetime,
            is_configured=lambda: self._is_configured,
            after_first=lambda: ask_group(run, discovery),
        )

    def _find_stack(self) -> None:
        self._wait_for_config(STACK_CONFIG_WAIT_SECONDS)
        listening = self._run.request.listening
        is_named = listening.stack and listening.resource
        if listening.cloudformation and not is_named:
            with contextlib.suppress(AgentError):
                self._discovery.stack(self._lifetime.at_most(bounds.CALL))

    def _load_clients(self) -> None:
        """Load the signals' clients: at once, and again when the config has said who listens."""
        run = self._run
        try:
            # The region comes with the instance's id. Clients for the right region need not be made again.
            run.clock.wait(lambda: run.record.instance_id, REGION_WAIT_SECONDS)
            load_clients(self._discovery, run.record.phase, run.request)
            self._wait_for_config(self._lifetime.remaining())
            load_clients(self._discovery, run.record.phase, run.request)
        finally:
            self._are_clients_loaded = True


def _has_fresh_verdict(run: Run) -> bool:
    """Whether the verdict was reached no longer ago than one call may take."""
    if run.record.state == RUNNING:
        return False
    decided_at = run.record.seconds
    return run.elapsed() <= decided_at + bounds.CALL


def _hook_to_keep_open(run: Run) -> str:
    if run.phase.hook:
        return run.phase.hook
    # On the way out of a warm pool, the launch hook's timer is already running during `on_boot`.
    if run.record.phase == ON_BOOT and run.request.watch.group:
        return LAUNCH_HOOK
    return ""
