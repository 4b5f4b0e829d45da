"""Gets ready for the verdict while the steps run, so that it can be sent whatever they do to the host.

It stores the instance's id and credentials, finds the stack, and keeps the lifecycle hook from timing out.
"""

from __future__ import annotations

import contextlib

from agent.aws import imds
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.promise import bounds
from agent.promise.phases import LAUNCH_HOOK, ON_BOOT
from agent.run.background import Background
from agent.run.watch_needs import learn_watch_needs
from agent.signals.discovery import Discovery
from agent.signals.heartbeats import Heartbeats
from agent.state.run import Run

_RENEW_SECONDS = 4  # A shutdown waits this long for the last heartbeat before a reboot.
_CREDENTIALS_SECONDS = 3
_LEAST_IMDS_SECONDS = 1  # IMDS is given this long even after the run's deadline.
_HEARTBEAT_CONFIG_WAIT_SECONDS = 5  # A config that is slow to come must not let the hook time out.
_STACK_CONFIG_WAIT_SECONDS = 1


class SignalPreparation:
    def __init__(self, run: Run, discovery: Discovery, background: Background) -> None:
        self._run = run
        self._discovery = discovery
        self._background = background
        self._lifetime = background.lifetime
        self._imds_deadline = run.machine.deadline(bounds.IMDS)
        self._hook_kind = _hook_to_keep_open(run)
        self._heartbeats = Heartbeats(run, discovery, self._hook_kind)

    def prepare(self) -> None:
        """Call this in a thread of its own, as it sends heartbeats for as long as the hook needs them."""
        if not self._hook_kind or imds.is_disabled():
            self.identify(self._lifetime)
            return

        self._store_imds_facts()
        if self._run.phase.hook == LAUNCH_HOOK:  # Only a run that leads into service signals a stack.
            with contextlib.suppress(RuntimeError):  # With no thread to spare, the signal finds the stack itself.
                self._background.start(self._find_stack)

        self._background.wait_for_config(_HEARTBEAT_CONFIG_WAIT_SECONDS)
        self._heartbeats.keep_up(
            self._lifetime,
            is_configured=lambda: self._background.is_configured,
            after_first=lambda: learn_watch_needs(self._run, self._discovery),
        )

    def renew_hooks(self) -> None:
        """Send a last heartbeat before a reboot, so that the hooks stay open until the next boot goes on."""
        self._heartbeats.renew(self._run.machine.deadline(_RENEW_SECONDS))

    def identify(self, deadline: Deadline) -> AgentError | None:
        """Store the instance's id. Return what went wrong, if IMDS does not say."""
        if not self._run.phase.needs_imds or imds.is_disabled():
            return None

        seconds_left = min(deadline.remaining(), self._imds_deadline.remaining())
        call_deadline = self._run.machine.deadline(max(_LEAST_IMDS_SECONDS, seconds_left))
        try:
            identity = self._discovery.aws.instance.identity(call_deadline, fresh=True)
        except AgentError as error:
            return error
        self._run.identify(identity.id)
        return None

    def _store_imds_facts(self) -> None:
        """Each call stores its answer, so that the verdict can be sent even if IMDS stops answering."""
        # The group's target state is first, so that it is known whenever the instance's id is.
        self._discovery.target(self._lifetime)
        self.identify(self._lifetime)
        with contextlib.suppress(AgentError):
            self._discovery.aws.instance.keys(self._lifetime.at_most(_CREDENTIALS_SECONDS))

    def _find_stack(self) -> None:
        """Look the stack up from the instance's tags, unless the config or a flag names it."""
        self._background.wait_for_config(_STACK_CONFIG_WAIT_SECONDS)
        listening = self._run.request.listening
        is_named = listening.stack and listening.resource
        if listening.cloudformation and not is_named:
            with contextlib.suppress(AgentError):
                self._discovery.stack(self._lifetime.at_most(bounds.CALL))


def _hook_to_keep_open(run: Run) -> str:
    """Return the kind of lifecycle hook that waits for this run, or "" if none does."""
    if run.phase.hook:
        return run.phase.hook
    # On the way out of a warm pool, the launch hook's timer is already running during `on_boot`.
    if run.record.phase == ON_BOOT and run.request.watch.group:
        return LAUNCH_HOOK
    return ""
