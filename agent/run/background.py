"""The threads that work beside a run's steps, so that its verdict can be sent whatever the steps do to the host.

- One supervises. It restarts the guard, which is the process that sends a failure if this one dies.
- One prepares the signals. It stores the instance's id and credentials, finds the stack, and sends the heartbeats
  that keep a lifecycle hook from timing out.
- One loads the AWS clients, before a step can delete their packages.

An error in a thread is only logged. The code that sends the verdict repeats what failed here, and reports that.
"""

from __future__ import annotations

import contextlib
from typing import Callable

from agent.aws import imds
from agent.deadline import Deadline
from agent.errors import AgentError, Stopped
from agent.logs import log
from agent.promise import bounds
from agent.promise.phases import LAUNCH_HOOK, ON_BOOT
from agent.run.supervisor import supervise
from agent.run.watch_needs import learn_watch_needs
from agent.signals.delivery import load_clients
from agent.signals.discovery import Discovery
from agent.signals.heartbeats import Heartbeats
from agent.state.run import Run
from agent.state.warning import warn

RENEW_SECONDS = 4  # For the last heartbeat before a reboot. The shutdown waits for it.
KEYS_SECONDS = 3  # For the role's credentials, which are saved in case IMDS dies.
LEAST_IMDS_SECONDS = 1  # IMDS is given this long even after the run's deadline.
# How long each thread waits for a fact before it goes on without.
HEARTBEAT_CONFIG_WAIT_SECONDS = 5  # A config that is slow to come must not let the hook time out.
STACK_CONFIG_WAIT_SECONDS = 1
REGION_WAIT_SECONDS = 0.2


class Background:
    """The runner's main thread calls the public methods. The threads do the rest."""

    def __init__(self, run: Run, discovery: Discovery) -> None:
        self._run = run
        self._discovery = discovery
        self._guard = run.machine.guard(run.record.phase)
        self._lifetime = run.machine.deadline()  # This is cancelled when the run is over.
        self._imds_deadline = run.machine.deadline(bounds.IMDS)
        self._hook_kind = _hook_to_keep_open(run)
        self._heartbeats = Heartbeats(run, discovery, self._hook_kind)
        self._is_configured = False
        self._are_clients_loaded = False
        self._has_awaited_guard = False

    def start(self) -> None:
        self._start_thread(lambda: supervise(self._run, self._guard, self._lifetime))
        self._start_thread(self._prepare_signals)
        self._start_thread(self._load_clients)

    def stop(self) -> None:
        self._lifetime.cancel(Stopped("stopped", "the run is over"))

    def note_configured(self) -> None:
        """Tell the threads that the config has named the hooks and the stack, or could not be read."""
        self._is_configured = True

    def renew_hooks(self) -> None:
        """Send a last heartbeat before a reboot, so that the hooks stay open until the next boot goes on."""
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
            warn(self._run, "unguarded", warning)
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

    def _prepare_signals(self) -> None:
        """Store what IMDS knows, find the stack, and then send heartbeats for as long as the hook needs them."""
        if not self._hook_kind or imds.is_disabled():
            self.identify(self._lifetime)
            return

        self._store_imds_facts()
        if self._run.phase.hook == LAUNCH_HOOK:  # Only a run that leads into service has news for a stack.
            with contextlib.suppress(RuntimeError):  # With no thread to spare, the signal finds the stack itself.
                self._start_thread(self._find_stack)

        self._wait_for_config(HEARTBEAT_CONFIG_WAIT_SECONDS)
        self._heartbeats.keep_up(
            self._lifetime,
            is_configured=lambda: self._is_configured,
            after_first=lambda: learn_watch_needs(self._run, self._discovery),
        )

    def _store_imds_facts(self) -> None:
        """Each call stores its answer, so that the verdict can be sent even if IMDS stops answering."""
        # The group's target state is first, so that it is known whenever the instance's id is.
        self._discovery.target(self._lifetime)
        self.identify(self._lifetime)
        with contextlib.suppress(AgentError):
            self._discovery.aws.instance.keys(self._lifetime.at_most(KEYS_SECONDS))

    def _find_stack(self) -> None:
        """Look the stack up from the instance's tags, unless the config or a flag names it."""
        self._wait_for_config(STACK_CONFIG_WAIT_SECONDS)
        listening = self._run.request.listening
        is_named = listening.stack and listening.resource
        if listening.cloudformation and not is_named:
            with contextlib.suppress(AgentError):
                self._discovery.stack(self._lifetime.at_most(bounds.CALL))

    def _load_clients(self) -> None:
        """Load them at once, and again when the config is read, as it may name more services to signal."""
        run = self._run
        try:
            # The region comes with the instance's id. Clients for the right region need not be made again.
            run.clock.wait(lambda: run.record.instance_id, REGION_WAIT_SECONDS)
            load_clients(self._discovery, run.record.phase, run.request)
            self._wait_for_config(self._lifetime.remaining())
            load_clients(self._discovery, run.record.phase, run.request)
        finally:
            self._are_clients_loaded = True


def _hook_to_keep_open(run: Run) -> str:
    """Return the kind of lifecycle hook that waits for this run, or "" if none does."""
    if run.phase.hook:
        return run.phase.hook
    # On the way out of a warm pool, the launch hook's timer is already running during `on_boot`.
    if run.record.phase == ON_BOOT and run.request.watch.group:
        return LAUNCH_HOOK
    return ""
