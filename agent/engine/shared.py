"""What all the steps of a run share."""

from __future__ import annotations

import threading
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Callable

from agent.config.batching import Batch
from agent.config.scope import Scope
from agent.engine.items import Lists
from agent.engine.limits import Limits
from agent.engine.prefetch import Prefetcher
from agent.engine.values import Values
from agent.errors import AgentError
from agent.promise.changes import EarlierChanges
from agent.state.run import Run


@dataclass
class Shared:
    run: Run
    limits: Limits
    scope: Scope
    values: Values
    env: dict[str, str]
    prefetcher: Prefetcher
    lists: Lists
    earlier: EarlierChanges
    # The variables whose lookup failed, and that a drain goes on without.
    missing_env: dict[str, AgentError]
    # Waits until a signal needs nothing more that a command could break.
    before_command: Callable[[], None]
    after_step: Callable[[], None]
    # Is given the name of the step that asks, and that of the step which it asks about.
    has_changed: Callable[[str, str], bool]
    # Is called again and again while cloud-init is awaited.
    meanwhile: Callable[[], None] = lambda: None
    # The lookups that can be made in one call, by the name of the step.
    batches: dict[str, Batch] = field(default_factory=dict)
    # One lock for each group of steps that must not run side by side.
    turns: dict[str, threading.Lock] = field(default_factory=lambda: defaultdict(threading.Lock))
