"""The `_hooks` command, which asks the group whether a hook of ours is open with no run to answer it.

It is a process of its own, so that the watcher never loads boto3.
"""

from __future__ import annotations

from agent.backoff import attempts
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.promise import bounds
from agent.promise.group import state_of
from agent.promise.hook_waits import may_be_open, wait_of_hook
from agent.promise.phases import LAUNCH, LAUNCH_HOOK
from agent.run.parts import Parts
from agent.signals.discovery import Discovery
from agent.state.request import Listening, Request
from agent.watch.missed_hooks import EXIT_CLOSED, EXIT_OPEN

_FIRST_PAUSE = 1
_LONGEST_PAUSE = 20


def find_open_hook(parts: Parts, kind: str) -> int:
    """Ask until the group gives a clear answer about this kind of hook, and return that as an exit code."""
    request = parts.store(LAUNCH).request() or Request()
    if request.flags.report_only:  # Only a heartbeat can tell, and no run would answer the hook.
        return EXIT_CLOSED

    parts.set_up(request, process="watcher")
    discovery = parts.discovery(None)
    patience = parts.machine.deadline(bounds.DELIVERY)

    for _ in attempts(patience, first=_FIRST_PAUSE, longest=_LONGEST_PAUSE, jitter=parts.machine.jitter):
        try:
            is_open = _is_open(discovery, kind, request.listening, patience.at_most(bounds.SLOW_CALL))
        except AgentError:
            continue
        if is_open is not None:
            return EXIT_OPEN if is_open else EXIT_CLOSED
    return EXIT_CLOSED


def _is_open(discovery: Discovery, kind: str, listening: Listening, deadline: Deadline) -> bool | None:
    """Return None if it is too early to tell."""
    if not discovery.group(deadline):
        return None

    is_launch = kind == LAUNCH_HOOK
    hooks = discovery.hooks(is_launch, listening.hook_patterns(is_launch), deadline)
    if not hooks.ours:
        return False

    # The state is asked for first: if it is past the wait, no hook can open between the two questions.
    state = state_of(discovery.state(deadline))

    # A wait state may be due to another hook. Only a heartbeat shows that ours is open.
    for hook in hooks.ours:
        is_open = discovery.heartbeat(hook.name, deadline)
        if is_open:
            return True

    wait = wait_of_hook(kind)
    if state in wait.early or may_be_open(wait, state):
        return None
    return False
