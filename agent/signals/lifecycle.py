"""Auto Scaling's lifecycle hooks: heartbeats while the steps run, then the result."""

from __future__ import annotations

import random
import threading
from typing import Callable

from agent.aws.connection import Aws
from agent.deadline import Deadline
from agent.errors import AgentError, Denied, Transient
from agent.logs import log
from agent.retry import retry
from agent.signals.discovery import Discovery, Hook, is_codedeploys
from agent.signals.listener import DELIVERY_SECONDS, LOOK_AGAIN_SECONDS, Answer, Listener, nobody
from agent.state.ledger import Ledger
from agent.state.record import (
    DELIVERED,
    LAUNCH,
    LIFE,
    NOT_NEEDED,
    ON_TERMINATE,
    PENDING,
    RELEASE,
    UNKNOWN,
    Record,
)
from agent.state.request import Listening
from agent.state.store import all_records

FIXES = "attach a role with autoscaling:DescribeAutoScalingInstances and autoscaling:DescribeLifecycleHooks"
# Another hook can hold the instance in its wait state long after ours is closed.
HELD_BY_ANOTHER_SECONDS = 45
LONGEST_HEARTBEAT_SECONDS = 60
_NOT_OPEN = "No active Lifecycle Action"


def is_draining(record: Record) -> bool:
    return record.phase in (ON_TERMINATE, RELEASE)


def hooks_of(
    record: Record, listening: Listening, discovery: Discovery, deadline: Deadline
) -> tuple[list[Hook], list[Hook]]:
    """The hooks that this run answers, and the others of their kind."""
    draining = is_draining(record)
    return discovery.hooks(not draining, listening.terminate_hooks if draining else listening.hooks, deadline)


class Lifecycle(Listener):
    target = "lifecycle"

    def __init__(self, ledger: Ledger, aws: Aws, discovery: Discovery) -> None:
        super().__init__(ledger, aws, discovery)
        self._draining = is_draining(ledger.record)
        self._result = "CONTINUE" if self.succeeded or self._draining else "ABANDON"
        self._answers: dict[str, Answer] = {}
        self._maybe_sent: set[str] = set()

    def send(self, deadline: Deadline) -> Answer:
        if not self.listening.lifecycle:
            return Answer(NOT_NEEDED, "turned off in the config")
        if self._result == "ABANDON" and self.listening.on_failure == "keep":
            return Answer(NOT_NEEDED, "on_failure is keep, so a launch hook is left to time out")
        if any(r.phase in LIFE and r.number > self.ledger.record.number for r in all_records(self.layout).values()):
            return Answer(NOT_NEEDED, "the instance has moved on, and a later phase answers its hooks")
        try:
            group = self.discovery.group(deadline)
            if not group and self.discovery.target(deadline):
                return Answer(UNKNOWN, "the group does not list this instance yet", DELIVERY_SECONDS)
            if not group:
                return nobody("the instance is not in a group")
            ours, others = hooks_of(self.ledger.record, self.listening, self.discovery, deadline)
        except AgentError as error:
            if isinstance(error, Transient) and self.discovery.seems_in_group():
                raise
            return self.cannot_look(error, FIXES)
        warn_about_hooks(self.ledger, ours, others)
        if not ours:
            return self._no_hook(others)
        answers = [self._answer(group, hook.name, deadline) for hook in ours]
        ranked = sorted(answers, key=lambda answer: (answer.state != PENDING, answer.state != DELIVERED))
        return ranked[0]._replace(detail="; ".join(dict.fromkeys(answer.detail for answer in ranked)))

    def _no_hook(self, others: list[Hook]) -> Answer:
        declared = self.listening.terminate_hooks if self._draining else self.listening.hooks
        if declared and not all(map(is_codedeploys, declared)):
            names = ", ".join(hook.name for hook in others) or "none"
            return Answer(UNKNOWN, f"no hook matches {', '.join(declared)}; the group has: {names}", LOOK_AGAIN_SECONDS)
        return Answer(NOT_NEEDED, "the group has no hook of ours")

    def _answer(self, group: str, hook: str, deadline: Deadline) -> Answer:
        """Each hook on its own, so that one that fails does not hold back the next."""
        if hook not in self._answers or self._answers[hook].state == PENDING:
            try:
                self._answers[hook] = self._complete(group, hook, deadline)
            except (Transient, Denied) as error:
                self._answers[hook] = Answer(PENDING, error.message, DELIVERY_SECONDS, isinstance(error, Denied))
        return self._answers[hook]

    def _complete(self, group: str, hook: str, deadline: Deadline) -> Answer:
        record = self.ledger.record
        # With a warm pool a hook fires more than once, and a late answer must not close the wrong wait.
        if record.warmed or record.phase != LAUNCH:
            state = self.discovery.state(deadline)
            if state and not self._is_waiting(state):
                return self._not_open(hook, state)
        try:
            self.discovery.call(
                "complete_lifecycle_action",
                deadline,
                AutoScalingGroupName=group,
                LifecycleHookName=hook,
                InstanceId=self.discovery.instance_id(deadline),
                LifecycleActionResult=self._result,
            )
        except Transient:
            self._maybe_sent.add(hook)
            raise
        except AgentError as error:
            if _NOT_OPEN not in error.message:
                raise
            return self._not_open(hook, self.discovery.state(deadline))
        return Answer(DELIVERED, f"{self._result} to {hook}")

    def _is_waiting(self, state: str) -> bool:
        return state == self._wait_state() or (self._draining and "Terminating:Wait" in state)

    def _wait_state(self) -> str:
        record = self.ledger.record
        if record.warmed and not record.target.endswith("Terminated"):
            return "Warmed:Pending:Wait"
        return "Terminating:Wait" if self._draining else "Pending:Wait"

    def _not_open(self, hook: str, state: str) -> Answer:
        """That reply means too early, already answered, or timed out. The state tells which."""
        if self.ledger.record.phase == LAUNCH and not self.ledger.record.target:  # a guard settled it
            state = state.removeprefix("Warmed:")
        waiting = Answer(
            PENDING,
            f"{hook} is not open yet; the instance is {state or 'in an unknown state'}",
            DELIVERY_SECONDS,
        )
        if self._is_early(state):
            return waiting
        held = not state or self._is_waiting(state)
        if held and self.seconds_since(hook) < (5 if hook in self._maybe_sent else HELD_BY_ANOTHER_SECONDS):
            return waiting
        removed = "Terminat" in state
        fits = removed if self._result == "ABANDON" else self._draining or not removed
        if hook in self._maybe_sent and fits:
            return Answer(DELIVERED, f"{self._result} to {hook}; the reply was lost, but the hook has closed")
        return Answer(NOT_NEEDED, f"{hook} is not waiting; the instance is {state or 'in an unknown state'}")

    def _is_early(self, state: str) -> bool:
        record = self.ledger.record
        if self._draining and not record.target.startswith(("Terminated", "Warmed:")):
            return False  # a Spot notice: the watcher answers the hook if the group ever opens it
        if state == self._wait_state().removesuffix(":Wait") or state == "Warmed:Terminating":
            return self._draining or "Terminating" not in state
        if self._draining and not state:  # a load balancer can take an hour to let go, and the hook opens only then
            return record.target.endswith("Terminated")
        if self._draining:  # the target changes first, and the state follows
            return not (state.endswith((":Wait", ":Proceed", "Terminated", "Retained")) or state == record.target)
        return record.phase != LAUNCH and state.startswith("Warmed:") and "Terminat" not in state


def warn_about_hooks(ledger: Ledger, ours: list[Hook], others: list[Hook]) -> None:
    if is_draining(ledger.record):
        return
    warnings = [
        f"hook {hook.name} has DefaultResult CONTINUE, so an instance that never answers goes into service; "
        "set it to ABANDON"
        for hook in ours
        if hook.default_result == "CONTINUE"
    ] + [
        f'hook {hook.name} is left to its owner; to claim it, put "bootstrap" in its name, '
        "or name it in signals.lifecycle.hook or --lifecycle-hook"
        for hook in others
        if not is_codedeploys(hook.name)
    ]
    for warning in filter(ledger.warn, warnings):
        log.warning("hook_warning", detail=warning)


def send_heartbeats(
    ledger: Ledger, discovery: Discovery, running: Deadline, configured: threading.Event, looked: Callable[[], None]
) -> None:
    """Until `running` is cancelled. Nothing that goes wrong here disturbs the steps."""
    pause = 1.0
    while not running.stopped() and ledger.request.listening.lifecycle:
        is_final = configured.is_set()  # until then, the config may yet claim another hook
        try:
            group = discovery.group(running)
            ours, others = hooks_of(ledger.record, ledger.request.listening, discovery, running) if group else ([], [])
            if is_final:
                looked()
                warn_about_hooks(ledger, ours, others)
                if group and not ours:
                    return
            if ours:
                pause = min(LONGEST_HEARTBEAT_SECONDS, min(hook.timeout for hook in ours) / 3)
                for hook in ours:
                    _beat(discovery, str(group), hook, running.at_most(pause))
            else:
                pause = min(2 * pause, LONGEST_HEARTBEAT_SECONDS if is_final else 5)
        except AgentError as error:
            log.debug("heartbeat_skipped", error=error.message)
            pause = min(2 * pause, 10)
        running.sleep(pause * random.uniform(0.5, 1))


def _beat(discovery: Discovery, group: str, hook: Hook, deadline: Deadline) -> None:
    request = {
        "AutoScalingGroupName": group,
        "LifecycleHookName": hook.name,
        "InstanceId": discovery.instance_id(deadline),
    }
    try:
        retry(
            lambda: discovery.call("record_lifecycle_action_heartbeat", deadline, **request),
            deadline,
            quiet=True,
        )
    except AgentError as error:
        report = log.debug if _NOT_OPEN in error.message or deadline.stopped() else log.warning
        report("heartbeat_failed", hook=hook.name, error=error.message)
