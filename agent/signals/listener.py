"""What every listener is given."""

from __future__ import annotations

from typing import Any, ClassVar, Protocol

from agent.aws.imds import is_disabled
from agent.deadline import Deadline
from agent.errors import AgentError, Transient
from agent.promise import bounds
from agent.promise.delivery import Answer
from agent.promise.group import target_of, why_withhold_success
from agent.promise.record import NOT_NEEDED, PENDING, SUCCEEDED, UNKNOWN, Record
from agent.signals.discovery import Discovery, is_codedeploys
from agent.state.run import Run
from agent.state.store import Store

IMDS_GLANCE_SECONDS = 1


class Surroundings(Protocol):
    def store(self, phase: str) -> Store: ...

    def records(self) -> dict[str, Record]: ...

    def check_health(self, settings: dict[str, Any]) -> str | None: ...

    def listener(self, target: str) -> type[Listener] | None: ...

    def publish(self, own: Record | None = None) -> None: ...


def nobody(detail: str) -> Answer:
    return Answer(NOT_NEEDED, detail, bounds.LOOK_AGAIN)


class Listener:
    """`send` makes one try. A Transient or a Denied that escapes it is retried for the whole hour."""

    target: ClassVar[str]

    def __init__(self, run: Run, discovery: Discovery, surroundings: Surroundings) -> None:
        self.run, self.discovery, self.surroundings = run, discovery, surroundings
        self.aws, self.machine, self.listening = discovery.aws, run.machine, run.request.listening
        self.succeeded = run.record.state == SUCCEEDED
        self._first_asked: dict[str, float] = {}

    def send(self, deadline: Deadline) -> Answer:
        raise NotImplementedError

    def seconds_since(self, event: str) -> float:
        """The time since this was first asked about that event."""
        now = self.run.clock.now()
        return now - self._first_asked.setdefault(event, now)

    def why_withhold_success(self, deadline: Deadline, *, to_hook: bool = False) -> str:
        if not self.succeeded:
            return ""
        self.discovery.target(deadline.at_most(IMDS_GLANCE_SECONDS))
        return why_withhold_success(self.run.record, target_of(self.discovery.last_target()), to_hook=to_hook)

    def is_left_to_codedeploy(self, deadline: Deadline) -> bool:
        """Whether CodeDeploy's hook is to end a failed launch, once the deployment's gate has reported the reason."""
        if self.listening.on_failure or not self.listening.codedeploy:
            return False
        # With no names to go by, a lookup that is denied raises, and is not taken for a group without that hook.
        _, others = self.discovery.hooks(True, (), deadline)
        return any(is_codedeploys(hook.name) for hook in others)

    def cannot_look(self, error: AgentError, fixes: str, retry_for: float = bounds.DELIVERY) -> Answer:
        """Not knowing whether anyone listens is no answer: a new role's permissions can be minutes late."""
        if error.code == "imds_unreachable":  # no permission or flag would help
            fixes = error.hint or fixes
        elif isinstance(error, Transient) and self.seconds_since("search") < bounds.SEARCH:
            return Answer(PENDING, error.message, bounds.DELIVERY)
        detail = f"cannot tell whether one is waiting ({error.message}). To fix: {fixes}"
        return Answer(UNKNOWN, detail, 0 if is_disabled() else retry_for)

    def cannot_find_group(self, error: AgentError, fixes: str, deadline: Deadline) -> Answer:
        if self.discovery.seems_in_group():
            if isinstance(error, Transient):
                raise error
            return self.cannot_look(error, fixes)
        has_no_target = self.discovery.target(deadline.at_most(IMDS_GLANCE_SECONDS)) == ""
        is_alone = has_no_target and not isinstance(error, Transient)
        return self.cannot_look(error, fixes, bounds.LOOK_AGAIN if is_alone else bounds.DELIVERY)
