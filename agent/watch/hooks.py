"""`_hooks`: asks whether a hook of ours is open with no run to answer it. The watcher itself never loads boto3."""

from __future__ import annotations

import contextlib
import itertools

from agent.deadline import Deadline
from agent.errors import AgentError
from agent.promise import bounds
from agent.promise.group import may_be_open, state_of, wait_for_hook
from agent.promise.phases import LAUNCH, LAUNCH_HOOK
from agent.run.parts import Parts
from agent.signals.discovery import Discovery
from agent.state.request import Request
from agent.watch.doubt import CLOSED, OPEN


def find_open_hook(parts: Parts, kind: str) -> int:
    request = parts.store(LAUNCH).request() or Request()
    parts.set_up(request, process="watcher")
    discovery, patience = parts.discovery(None), parts.machine.deadline(bounds.DELIVERY)
    patterns = request.listening.hooks if kind == LAUNCH_HOOK else request.listening.terminate_hooks
    for tries in itertools.count(1):
        with contextlib.suppress(AgentError):
            if (is_open := _is_open(discovery, kind, patterns, patience.at_most(bounds.SLOW_CALL))) is not None:
                return OPEN if is_open else CLOSED
        patience.sleep(bounds.backoff(tries, 1, 20, parts.machine.jitter()))
        if patience.stopped():
            break
    return CLOSED


def _is_open(discovery: Discovery, kind: str, patterns: tuple[str, ...], deadline: Deadline) -> bool | None:
    """A wait state may be another hook's. Only a heartbeat shows that ours is open."""
    if not discovery.group(deadline):
        return None
    ours = discovery.hooks(kind == LAUNCH_HOOK, patterns, deadline)[0]
    if not ours:
        return False
    # The state comes first: if it is past the wait, no hook can open between the two questions.
    wait, state = wait_for_hook(kind), state_of(discovery.state(deadline))
    if any(discovery.heartbeat(hook.name, deadline) for hook in ours):
        return True
    return None if state in wait.early or may_be_open(wait, state) else False
