"""The `_drain_wait` command, which asks the group whether a drain's turn has come, and sets the watcher's timer.

It is a process of its own, so that the watcher never loads boto3.
"""

from __future__ import annotations

import contextlib

from agent.deadline import Deadline
from agent.errors import AgentError, Denied
from agent.promise import bounds, drain
from agent.promise.group import GroupState, state_of, target_of
from agent.promise.phases import LAUNCH
from agent.run.parts import Parts
from agent.signals.discovery import SHORTEST_HOOK_SECONDS, Hook, claims
from agent.state.drain_wait import DrainWait, read_drain_wait, write_drain_wait
from agent.state.request import Request

_FIRST_PAUSE = 1
_LONGEST_PAUSE = 20
_POLLS_PER_SILENCE = 3
_NEVER_OPENED = "the drain began though its termination hook had not opened, as the deregistration delay had passed"


def wait_for_hook(parts: Parts) -> None:
    launch = parts.store(LAUNCH)
    request = launch.request() or Request()
    parts.set_up(request, process="watcher")

    records = parts.records()
    wait = read_drain_wait(launch, records) if LAUNCH in records else None
    if wait:
        _HookPoller(parts, request, wait).poll()


class _HookPoller:
    def __init__(self, parts: Parts, request: Request, wait: DrainWait) -> None:
        self._parts = parts
        self._machine = parts.machine
        self._launch = parts.store(LAUNCH)
        self._wait = wait
        self._patterns = request.listening.terminate_hooks
        self._discovery = parts.discovery(None)
        self._delay: float | None = None
        # What the launch found stands in until the group has listed its hooks again. It is None after a reboot.
        self._hooks = self._hooks_at_launch()

    def poll(self) -> None:
        """Ask until the drain's turn has come, or the watcher waits no more."""
        if self._hooks:
            # The hooks' timeouts may allow the group longer for its first answer than the watcher has assumed.
            silence_ends_at = self._wait.since + self._longest_silence()
            self._set_timer(max(self._wait.until, silence_ends_at), self._wait.warning)

        tries = 0
        while self._is_awaited():
            is_to_come = self._ask()
            if is_to_come is False:
                self._set_timer(0, warning="")  # That time has passed, so the drain begins at once.
                return
            if is_to_come:
                self._put_off()

            tries += 1
            longest_pause = min(_LONGEST_PAUSE, self._longest_silence() / _POLLS_PER_SILENCE)
            pause = bounds.backoff(tries, _FIRST_PAUSE, longest_pause, self._machine.jitter())
            self._machine.deadline().sleep(pause)

    def _hooks_at_launch(self) -> list[Hook] | None:
        hooks = self._parts.discovery(self._launch).known_hooks()
        if hooks is None:
            return None
        return [hook for hook in hooks if not hook.launch and claims(hook, self._patterns)]

    def _ask(self) -> bool | None:
        """Tell whether a hook of ours is yet to open. Return None if that is not known."""
        try:
            return self._is_hook_to_come(self._machine.deadline(bounds.CALL))
        except AgentError as error:
            # Without a hook, nothing holds the instance while the question is asked again.
            had_no_hook = self._hooks == []
            may_not_find_hooks = self._hooks is None and isinstance(error, Denied)
            if had_no_hook or may_not_find_hooks:
                return False
            return None

    def _is_hook_to_come(self, deadline: Deadline) -> bool | None:
        discovery = self._discovery
        if not discovery.group(deadline):
            return None
        self._hooks = discovery.hooks(launch=False, patterns=self._patterns, deadline=deadline).ours
        if not self._hooks:
            return False

        state = state_of(discovery.state(deadline))
        if state in (GroupState.UNKNOWN, GroupState.UNLISTED):
            return not self._is_any_open(self._hooks, deadline)
        return drain.is_hook_to_come(target_of(self._wait.target), state)

    def _is_any_open(self, hooks: list[Hook], deadline: Deadline) -> bool:
        """A role that may not read the state learns this from a heartbeat."""
        return any(self._discovery.heartbeat(hook.name, deadline) for hook in hooks)

    def _put_off(self) -> None:
        """The timer is set before the balancers are asked too, as they may be slow to answer."""
        silence_ends_at = self._machine.clock.now() + self._longest_silence()
        if self._delay is None:
            self._set_timer(silence_ends_at, self._wait.warning)
            self._delay = self._read_delay()

        delay_ends_at = self._wait.since + self._delay + drain.DELAY_MARGIN
        if delay_ends_at < silence_ends_at:
            self._set_timer(delay_ends_at, _NEVER_OPENED)
        else:
            self._set_timer(silence_ends_at, self._wait.warning)

    def _read_delay(self) -> float:
        """Return the balancers' longest delay. Without one, something else holds the hook back, such as VPC Lattice."""
        deadline = self._machine.deadline(bounds.CALL)
        with contextlib.suppress(AgentError):
            group = self._discovery.describe_group(deadline)
            if group and group.balancers:
                balancers = self._discovery.balancers
                return max(balancers.deregistration_delay(balancer, deadline) for balancer in group.balancers)
        return drain.LONGEST_DELAY

    def _longest_silence(self) -> float:
        """Return how long the drain waits on a group that does not answer."""
        shortest_timeout = min((hook.timeout for hook in self._hooks or ()), default=SHORTEST_HOOK_SECONDS)
        return drain.longest_silence(shortest_timeout)

    def _is_awaited(self) -> bool:
        """This process may outlive the watcher that started it, so it also keeps to the longest wait there can be."""
        records = self._parts.records()
        if LAUNCH not in records:
            return False
        wait = read_drain_wait(self._launch, records)
        if not wait or wait.since != self._wait.since:
            return False
        return self._machine.clock.now() < wait.since + drain.LONGEST_DELAY + drain.DELAY_MARGIN

    def _set_timer(self, until: float, warning: str) -> None:
        if self._is_awaited():
            write_drain_wait(self._launch, self._wait._replace(until=until, warning=warning))
