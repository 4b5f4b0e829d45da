"""The result for Auto Scaling's lifecycle hooks."""

from __future__ import annotations

from agent.deadline import Deadline
from agent.errors import AgentError, Denied, Throttled, Transient
from agent.logs import log
from agent.promise import bounds
from agent.promise.delivery import Answer
from agent.promise.group import LEAVING, may_be_open, state_of, wait_of
from agent.promise.life import has_moved_on
from agent.promise.phases import LAUNCH, LAUNCH_HOOK
from agent.promise.record import DELIVERED, NOT_NEEDED, PENDING, UNKNOWN
from agent.signals.discovery import NOT_OPEN, Discovery, Hook, is_codedeploys
from agent.signals.listener import Listener, Surroundings, nobody
from agent.state.run import Run

FIXES = "attach a role with autoscaling:DescribeAutoScalingInstances and autoscaling:DescribeLifecycleHooks"


class Lifecycle(Listener):
    target = "lifecycle"

    def __init__(self, run: Run, discovery: Discovery, surroundings: Surroundings) -> None:
        super().__init__(run, discovery, surroundings)
        self._is_launch = run.phase.hook == LAUNCH_HOOK
        self._patterns = self.listening.hooks if self._is_launch else self.listening.terminate_hooks
        self._result = "ABANDON" if self._is_launch and not self.succeeded else "CONTINUE"
        self._wait = wait_of(run.record)
        self._answers: dict[str, Answer] = {}
        self._maybe_sent: set[str] = set()

    def send(self, deadline: Deadline) -> Answer:
        if not self.listening.lifecycle:
            return Answer(NOT_NEEDED, "turned off in the config")
        if has_moved_on(self.surroundings.records(), self.run.record):
            return Answer(NOT_NEEDED, "the instance has moved on, and a later phase answers its hooks")
        try:
            group = self.discovery.group(deadline)
            if not group and (self.discovery.target(deadline) or self.discovery.seems_in_group()):
                return Answer(UNKNOWN, "the group does not list this instance yet", bounds.DELIVERY)
            if not group:
                return nobody("the instance is not in a group")
            if self.run.record.phase == LAUNCH and self.discovery.calls_again is not False:
                self.run.watch(group=True)  # before the answer, after which a power cut would leave nothing to ask
            ours, others = self.discovery.hooks(self._is_launch, self._patterns, deadline, to_answer=True)
        except AgentError as error:
            return self.cannot_find_group(error, FIXES, deadline)
        if self._is_launch:
            warn_about_hooks(self.run, ours, others)
        if self._result == "ABANDON" and self.listening.on_failure == "keep":
            return Answer(NOT_NEEDED, "on_failure is keep, so a launch hook is left to time out")
        if not ours:
            return self._no_hook(others)
        if self._result == "ABANDON" and self.is_left_to_codedeploy(deadline):
            return Answer(NOT_NEEDED, "the deployment is to report the failure, so a launch hook is left to time out")
        answers = [self._answer(group, hook.name, deadline) for hook in ours]
        ranked = sorted(answers, key=lambda answer: (answer.state != PENDING, answer.state != DELIVERED))
        detail = "; ".join(dict.fromkeys(answer.detail for answer in ranked))
        return ranked[0]._replace(detail=detail, retry_for=max(answer.retry_for for answer in answers))

    def _no_hook(self, others: list[Hook]) -> Answer:
        if self._patterns and not all(map(is_codedeploys, self._patterns)):
            names = ", ".join(hook.name for hook in others) or "none"
            detail = f"no hook matches {', '.join(self._patterns)}; the group has: {names}"
            return Answer(UNKNOWN, detail, bounds.LOOK_AGAIN)
        return Answer(NOT_NEEDED, "the group has no hook of ours")

    def _answer(self, group: str, hook: str, deadline: Deadline) -> Answer:
        """Each hook on its own, so that one that fails does not hold back the next."""
        if hook not in self._answers or self._answers[hook].retry_for:
            try:
                self._answers[hook] = self._complete(group, hook, deadline)
            except (Transient, Denied) as error:
                self._answers[hook] = Answer(PENDING, error.message, bounds.DELIVERY, isinstance(error, Denied))
        return self._answers[hook]

    def _complete(self, group: str, hook: str, deadline: Deadline) -> Answer:
        if self._wait.recurs and not may_be_open(self._wait, state_of(word := self.discovery.state(deadline))):
            return self._not_open(hook, word)
        if self._is_launch and (why := self.why_withhold_success(deadline, to_hook=True)):
            return Answer(NOT_NEEDED, why)
        request = {"AutoScalingGroupName": group, "LifecycleHookName": hook, "LifecycleActionResult": self._result}
        instance_id = self.discovery.instance_id(deadline)
        try:
            self.discovery.call("complete_lifecycle_action", deadline, InstanceId=instance_id, **request)
        except Transient as error:
            if not isinstance(error, Throttled):
                self._maybe_sent.add(hook)
            raise
        except AgentError as error:
            if NOT_OPEN not in error.message:
                raise
            return self._not_open(hook, self.discovery.state(deadline))
        return Answer(DELIVERED, f"{self._result} to {hook}")

    def _not_open(self, hook: str, word: str | None) -> Answer:
        """That means too early, already answered, or timed out. Only the state can tell which."""
        state, where = state_of(word), f"the instance is {word or 'in an unknown state'}"
        if state in self._wait.early:
            return Answer(PENDING, f"{hook} is not open yet; {where}", bounds.DELIVERY)
        if may_be_open(self._wait, state):
            # Ours may open yet, or another hook may hold the instance. So `run` stops waiting, but not the guard.
            if hook in self._maybe_sent:
                return Answer(UNKNOWN, f"the reply about {hook} was lost; {where}", bounds.DELIVERY)
            if self.seconds_since(hook) < bounds.HELD_BY_ANOTHER:
                return Answer(PENDING, f"{hook} is not open yet; {where}", bounds.DELIVERY)
            return Answer(NOT_NEEDED, f"{hook} is not waiting; {where}", bounds.DELIVERY)
        was_removed = state in LEAVING
        if hook in self._maybe_sent and (was_removed == (self._result == "ABANDON") or not self._is_launch):
            return Answer(DELIVERED, f"{self._result} to {hook}; the reply was lost, but the hook has closed")
        return Answer(NOT_NEEDED, f"{hook} is not waiting; {where}")


def warn_about_hooks(run: Run, ours: list[Hook], others: list[Hook]) -> None:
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
    for warning in filter(run.warn, warnings):
        log.warning("hook_warning", detail=warning)
