"""Sends the result to Auto Scaling's lifecycle hooks. An ABANDON ends the instance, unless the group retains it."""

from __future__ import annotations

from agent.deadline import Deadline
from agent.errors import AgentError, Denied, Throttled, Transient
from agent.promise import bounds
from agent.promise.delivery import Answer
from agent.promise.drain import abandons, has_drain_failed, has_never_served
from agent.promise.group import LEAVING, GroupState, state_of
from agent.promise.hook_waits import may_be_open, wait_of
from agent.promise.life import has_moved_on
from agent.promise.phases import LAUNCH, LAUNCH_HOOK
from agent.promise.record import DELIVERED, NOT_NEEDED, PENDING, UNKNOWN
from agent.signals.discovery import NOT_OPEN, Discovery, Hook, Hooks, is_codedeploys
from agent.signals.listener import Listener, Surroundings
from agent.state.run import Run
from agent.state.warning import warn

FIXES = "attach a role with autoscaling:DescribeAutoScalingInstances and autoscaling:DescribeLifecycleHooks"
_ABANDON = "ABANDON"
_CONTINUE = "CONTINUE"


class Lifecycle(Listener):
    target = "lifecycle"

    def __init__(self, run: Run, discovery: Discovery, surroundings: Surroundings) -> None:
        super().__init__(run, discovery, surroundings)
        self._is_launch = run.phase.hook == LAUNCH_HOOK
        self._patterns = self.listening.hook_patterns(self._is_launch)
        self._result = _ABANDON if self._is_launch and not self.succeeded else _CONTINUE
        self._wait = wait_of(run.record)
        self._answers: dict[str, Answer] = {}
        self._maybe_sent: set[str] = set()  # A call to these hooks got no reply, so it may have arrived.

    def send(self, deadline: Deadline) -> Answer:
        if not self.listening.lifecycle:
            return Answer(NOT_NEEDED, "turned off in the config")
        if has_moved_on(self.surroundings.records(), self.run.record):
            return Answer(NOT_NEEDED, "the instance has moved on, and a later phase answers its hooks")

        try:
            group = self.discovery.group(deadline)
            if not group:
                return self._no_group(deadline)
            self._ask_for_watcher()
            hooks = self.discovery.hooks(self._is_launch, self._patterns, deadline, to_answer=True)
        except AgentError as error:
            return self.group_lookup_failed(error, FIXES, deadline)

        if self._is_launch:
            warn_about_hooks(self.run, hooks)

        is_failed_launch = self._is_launch and not self.succeeded
        if is_failed_launch and self.listening.on_failure == "keep":
            return Answer(NOT_NEEDED, "on_failure is keep, so a launch hook is left to time out")
        if not hooks.ours:
            return self._no_hook(hooks.others)
        if is_failed_launch and self.is_left_to_codedeploy(deadline):
            return Answer(NOT_NEEDED, "the deployment is to report the failure, so a launch hook is left to time out")

        if self._answers_for_failed_drain():
            is_abandoned = abandons(
                self.run.record, retains=self._retains(deadline), has_other_hooks=bool(hooks.others)
            )
            self._result = _ABANDON if is_abandoned else _CONTINUE

        answers = []
        for hook in hooks.ours:
            answers.append(self._answer_hook(group, hook.name, deadline))
        return _combine(answers)

    def _answers_for_failed_drain(self) -> bool:
        # A drain with no steps has nothing to save. It fails, for one, if the launch's config was invalid.
        if self._is_launch or not self.run.request.watch.on_terminate:
            return False
        records = self.surroundings.records()
        return has_drain_failed(self.run.record, records) and not has_never_served(records)

    def _retains(self, deadline: Deadline) -> bool | None:
        """Tell whether the group keeps an instance that is abandoned. Return None if its policy cannot be read."""
        try:
            # Half of the time is kept for the answer.
            group = self.discovery.group_settings(deadline.at_most(deadline.remaining() / 2))
        except Transient:
            if self.seconds_since("policy") < bounds.SEARCH:
                raise
            return None
        except AgentError:
            return None
        return group.retains_abandoned if group else None

    def _ask_for_watcher(self) -> None:
        """This is stored before the hook is answered. After that, a power cut would leave no process to ask for it."""
        if self.run.record.phase == LAUNCH and self.discovery.group_may_call_again:
            self.run.watch(group=True)

    def _no_group(self, deadline: Deadline) -> Answer:
        if self.is_group_late(deadline):
            return Answer(UNKNOWN, "the group does not list this instance yet", bounds.DELIVERY)
        return Answer(NOT_NEEDED, "the instance is not in a group", bounds.LATE_LISTENER)

    def _no_hook(self, others: list[Hook]) -> Answer:
        expects_a_hook = any(not is_codedeploys(pattern) for pattern in self._patterns)
        if not expects_a_hook:
            return Answer(NOT_NEEDED, "the group has no hook of ours")

        wanted = ", ".join(self._patterns)
        present = ", ".join(hook.name for hook in others) or "none"
        return Answer(UNKNOWN, f"no hook matches {wanted}; the group has: {present}", bounds.LATE_LISTENER)

    def _answer_hook(self, group: str, hook: str, deadline: Deadline) -> Answer:
        """Each hook has an answer of its own, so that one that fails does not hold back the next."""
        earlier = self._answers.get(hook)
        if earlier and not earlier.retry_for:
            return earlier

        try:
            answer = self._complete(group, hook, deadline)
        except (Transient, Denied) as error:
            answer = Answer(PENDING, error.message, bounds.DELIVERY, refused=isinstance(error, Denied))
        self._answers[hook] = answer
        return answer

    def _complete(self, group: str, hook: str, deadline: Deadline) -> Answer:
        # Where the same hook can open again for a later move, the state must show that this is still our wait.
        if self._wait.recurs:
            state_name = self.discovery.state(deadline)
            if not may_be_open(self._wait, state_of(state_name)):
                return self._not_open(hook, state_name)

        if self._is_launch:
            why_withheld = self.why_withhold_success(deadline, to_hook=True)
            if why_withheld:
                return Answer(NOT_NEEDED, why_withheld)

        instance_id = self.discovery.instance_id(deadline)
        try:
            self.discovery.call(
                "complete_lifecycle_action",
                deadline,
                InstanceId=instance_id,
                AutoScalingGroupName=group,
                LifecycleHookName=hook,
                LifecycleActionResult=self._result,
            )
        except Transient as error:
            if not isinstance(error, Throttled):
                self._maybe_sent.add(hook)
            raise
        except AgentError as error:
            if NOT_OPEN not in error.message:
                raise
            return self._not_open(hook, self.discovery.state(deadline))
        return Answer(DELIVERED, f"{self._result} to {hook}")

    def _not_open(self, hook: str, state_name: str | None) -> Answer:
        """A hook that is not open is yet to open, already answered, or timed out. Only the state can tell which."""
        state = state_of(state_name)
        where = f"the instance is {state_name or 'in an unknown state'}"
        not_open_yet = Answer(PENDING, f"{hook} is not open yet; {where}", bounds.DELIVERY)

        if state in self._wait.early:
            return not_open_yet

        if may_be_open(self._wait, state):
            # Ours may open yet, or another hook may hold the instance. So `run` stops waiting, but the guard goes on.
            if hook in self._maybe_sent:
                return Answer(UNKNOWN, f"the reply about {hook} was lost; {where}", bounds.DELIVERY)
            if self.seconds_since(hook) < bounds.HELD_BY_ANOTHER:
                return not_open_yet
            return Answer(NOT_NEEDED, f"{hook} is not waiting; {where}", bounds.DELIVERY)

        if hook in self._maybe_sent and self._follows_from_our_result(state):
            return Answer(DELIVERED, f"{self._result} to {hook}; the reply was lost, but the hook has closed")
        return Answer(NOT_NEEDED, f"{hook} is not waiting; {where}")

    def _follows_from_our_result(self, state: GroupState) -> bool:
        # An instance goes the same way after a termination hook, whatever closed that.
        if not self._is_launch:
            return True
        if self._result == _ABANDON:
            return state in LEAVING
        return state not in LEAVING


def warn_about_hooks(run: Run, hooks: Hooks) -> None:
    warnings = []
    for hook in hooks.ours:
        if hook.default_result == _CONTINUE:
            warnings.append(
                f"hook {hook.name} has DefaultResult CONTINUE, so an instance that never answers goes into service; "
                "set it to ABANDON"
            )
    for hook in hooks.others:
        if not is_codedeploys(hook.name):
            warnings.append(
                f'hook {hook.name} is left to its owner; to claim it, put "bootstrap" in its name, '
                "or name it in signals.lifecycle.hook or --lifecycle-hook"
            )

    for warning in warnings:
        warn(run, "hook_warning", warning)


def _combine(answers: list[Answer]) -> Answer:
    """Make one answer of several hooks' answers. It is pending if any is, and else delivered if any is."""
    pending = [answer for answer in answers if answer.state == PENDING]
    delivered = [answer for answer in answers if answer.state == DELIVERED]
    others = [answer for answer in answers if answer.state not in (PENDING, DELIVERED)]
    ranked = pending + delivered + others

    unique_details = dict.fromkeys(answer.detail for answer in ranked)
    retry_for = max(answer.retry_for for answer in answers)
    return ranked[0]._replace(detail="; ".join(unique_details), retry_for=retry_for)
