"""The base class of the listeners, with the questions and the answers that several of them share."""

from __future__ import annotations

from typing import Any, ClassVar, Protocol

from agent.aws.connection import Aws
from agent.aws.imds import is_disabled
from agent.deadline import Deadline
from agent.errors import AgentError, Transient
from agent.promise import bounds
from agent.promise.delivery import Answer
from agent.promise.group import target_of, why_withhold_success
from agent.promise.record import PENDING, SUCCEEDED, UNKNOWN, Record
from agent.signals.discovery import Discovery, is_codedeploys
from agent.state.request import Request
from agent.state.run import Run
from agent.state.store import Store

IMDS_GLANCE_SECONDS = 1  # A question that a signal can do without gets no longer than this.


class Surroundings(Protocol):
    """What a delivery needs from the layers above it. `Parts` provides this."""

    def store(self, phase: str) -> Store: ...

    def records(self) -> dict[str, Record]: ...

    def check_health(self, settings: dict[str, Any]) -> str | None: ...

    def renew_health_values(self, request: Request, aws: Aws, deadline: Deadline) -> None: ...

    def listener(self, target: str) -> type[Listener] | None: ...

    def publish(self, own: Record | None = None) -> None: ...

    def begin_register(self, launch: Run, deadline: Deadline) -> bool: ...


class Listener:
    target: ClassVar[str]

    def __init__(self, run: Run, discovery: Discovery, surroundings: Surroundings) -> None:
        self.run = run
        self.discovery = discovery
        self.surroundings = surroundings
        self.aws = discovery.aws
        self.machine = run.machine
        self.listening = run.request.listening
        self.succeeded = run.record.state == SUCCEEDED
        self._first_seen_at: dict[str, float] = {}

    def send(self, deadline: Deadline) -> Answer:
        """Make one try. A Transient or a Denied that escapes from it is retried for the whole hour."""
        raise NotImplementedError

    def seconds_since(self, event: str) -> float:
        """Return the time since the first call with this event. That first call starts the timer, and returns 0."""
        now = self.run.clock.now()
        first_seen_at = self._first_seen_at.setdefault(event, now)
        return now - first_seen_at

    def why_withhold_success(self, deadline: Deadline, *, to_hook: bool = False) -> str:
        """Return why a success may no longer be sent, given where the instance is bound now; or "" if it may."""
        if not self.succeeded:
            return ""

        # This refreshes the last known target, which stands if IMDS does not answer.
        self.discovery.target(deadline.at_most(IMDS_GLANCE_SECONDS))
        target = target_of(self.discovery.last_target())
        return why_withhold_success(self.run.record, target, to_hook=to_hook)

    def is_left_to_codedeploy(self, deadline: Deadline) -> bool:
        """Tell whether CodeDeploy's hook is to end a failed launch, once the deployment's gate has reported why."""
        if self.listening.on_failure or not self.listening.codedeploy:
            return False

        # With no names to go by, a lookup that is denied raises, and is not taken for a group without that hook.
        hooks = self.discovery.hooks(launch=True, patterns=(), deadline=deadline)
        return any(is_codedeploys(hook.name) for hook in hooks.others)

    def is_group_late(self, deadline: Deadline) -> bool:
        """For an instance whose group was not found, tell whether there is a sign that it has one all the same."""
        target = self.discovery.target(deadline)
        return bool(target) or self.discovery.seems_in_group()

    def lookup_failed(self, error: AgentError, fixes: str, retry_for: float = bounds.DELIVERY) -> Answer:
        """Answer for a listener that could not be looked up. It is tried again: a role can be minutes late."""
        if error.code == "imds_unreachable":
            # No permission or flag would help.
            fixes = error.hint or fixes
        elif isinstance(error, Transient) and self.seconds_since("search") < bounds.SEARCH:
            return Answer(PENDING, error.message, bounds.DELIVERY)

        # Where IMDS is turned off, no later try could find more.
        if is_disabled():
            retry_for = 0
        return Answer(UNKNOWN, f"cannot tell whether one is waiting ({error.message}). To fix: {fixes}", retry_for)

    def group_lookup_failed(self, error: AgentError, fixes: str, deadline: Deadline) -> Answer:
        """Like `lookup_failed`, but it tries the harder, the more signs there are of a group."""
        is_transient = isinstance(error, Transient)
        if self.discovery.seems_in_group():
            if is_transient:
                raise error
            return self.lookup_failed(error, fixes)

        target = self.discovery.target(deadline.at_most(IMDS_GLANCE_SECONDS))
        seems_alone = target == "" and not is_transient
        if seems_alone:
            return self.lookup_failed(error, fixes, bounds.LATE_LISTENER)
        return self.lookup_failed(error, fixes)
