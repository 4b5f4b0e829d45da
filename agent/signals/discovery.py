"""Finds the stack, the group and the hooks. What is found is saved, so the guard need not ask IMDS again."""

from __future__ import annotations

import contextlib
import fnmatch
import random
import threading
from typing import Any, Callable, NamedTuple

from agent.aws.cloudformation import Route, signal_resource
from agent.aws.connection import Aws
from agent.aws.instance import read_notice
from agent.aws.tags import GROUP_TAG, read_imds_tags, read_tags
from agent.deadline import Deadline
from agent.errors import AgentError, Denied, Throttled
from agent.promise.pace import throttle_pause
from agent.state.store import Store

_STACK_TAGS = [
    "aws:cloudformation:stack-name",
    "aws:cloudformation:stack-id",
    "aws:cloudformation:logical-id",
]
# For a hook whose timeout cannot be read: the shortest that AWS allows.
SHORTEST_HOOK_SECONDS = 30
NOT_OPEN = "No active Lifecycle Action"


class Hook(NamedTuple):
    name: str
    launch: bool
    timeout: float = SHORTEST_HOOK_SECONDS
    default_result: str = ""


class _Throttle(NamedTuple):
    refusals: int = 0  # in a row
    until: float = 0
    message: str = ""
    hint: str = ""


def is_codedeploys(name: str) -> bool:
    return name.lower().startswith("codedeploy-managed-")


def claims(hook: Hook, patterns: tuple[str, ...]) -> bool:
    if is_codedeploys(hook.name):
        return False
    if patterns:
        return any(fnmatch.fnmatchcase(hook.name, pattern) for pattern in patterns)
    return "bootstrap" in hook.name.lower()


class Discovery:
    """Each method makes one try. An empty answer means that we found nothing; an error, that we could not look."""

    def __init__(self, aws: Aws, store: Store | None, jitter: Callable[[], float] = random.random) -> None:
        self.aws, self._store, self._jitter = aws, store, jitter
        self._found: dict[str, Any] = {}
        self._asking: set[str] = set()
        self._keeping = threading.Lock()

    @property
    def calls_again(self) -> bool | None:
        """Whether a hook or a warm pool can call on this instance after its launch; None until that is known."""
        answer: bool | None = self._known("calls_again")
        return answer

    @property
    def was_throttled(self) -> bool:
        return bool(self._known("throttle"))

    def note_calls_again(self, answer: bool) -> None:
        self._keep("calls_again", answer)

    def stack(self, deadline: Deadline) -> tuple[str, str] | None:
        """The stack's name and the logical id."""

        def look() -> list[str] | None:
            name, arn, resource = map(read_tags(self.aws, _STACK_TAGS, deadline).get, _STACK_TAGS)
            return [name or arn or "", resource] if (name or arn) and resource else None

        found = self._once("stack", look, deadline)
        return (found[0], found[1]) if found else None

    def group(self, deadline: Deadline) -> str | None:
        def look() -> str | None:
            tags = read_imds_tags(self.aws, [GROUP_TAG], deadline)
            if tags:
                return tags[GROUP_TAG]
            try:
                return self.membership(deadline)[0]
            except AgentError as error:
                if tags is not None and self.target(deadline) == "" and not self.last_target():
                    return None  # IMDS has said twice that there is none
                with contextlib.suppress(AgentError):
                    if isinstance(error, (Denied, Throttled)) and (tags := read_tags(self.aws, [GROUP_TAG], deadline)):
                        return tags[GROUP_TAG]
                raise

        name: str | None = self._once("group", look, deadline)
        return name

    def hooks(
        self, launch: bool, patterns: tuple[str, ...], deadline: Deadline, *, to_answer: bool = False
    ) -> tuple[list[Hook], list[Hook]]:
        """The group's launch or termination hooks: ours, and other people's."""

        def look() -> list[Hook]:
            reply = self.call("describe_lifecycle_hooks", deadline, AutoScalingGroupName=self.group(deadline))
            return [
                Hook(
                    hook["LifecycleHookName"],
                    hook.get("LifecycleTransition", "").endswith("LAUNCHING"),
                    hook.get("HeartbeatTimeout") or SHORTEST_HOOK_SECONDS,
                    hook.get("DefaultResult", ""),
                )
                for hook in reply.get("LifecycleHooks", [])
            ]

        # Whole names are enough for an answer, if the lookup is denied or would take the answer's turn.
        named = [] if set("".join(patterns)) & set("*?[") else [Hook(name, launch) for name in patterns]
        known = self._known("hooks")
        try:
            if named and to_answer and self.was_throttled and not known:
                hooks = named
            elif known == [] and not patterns:  # one that is named may only be late
                hooks = []
            else:
                hooks = [Hook(*fields) for fields in self._once("hooks", look, deadline) or []]
        except Denied:
            if not named:
                raise
            hooks = named
        hooks = [hook for hook in hooks if hook.launch == launch]
        return [h for h in hooks if claims(h, patterns)], [h for h in hooks if not claims(h, patterns)]

    def membership(self, deadline: Deadline) -> tuple[str, str]:
        """The group's name and the lifecycle state. Both are empty if no group lists us."""
        reply = self.call("describe_auto_scaling_instances", deadline, InstanceIds=[self.instance_id(deadline)])
        entry: dict[str, str] = next(iter(reply.get("AutoScalingInstances", [])), {})
        if name := entry.get("AutoScalingGroupName", ""):
            self._keep("group", name)
        return name, entry.get("LifecycleState", "")

    def state(self, deadline: Deadline) -> str | None:
        """None if the role may not ask."""
        try:
            return self.membership(deadline)[1]
        except Denied:
            return None

    def target(self, deadline: Deadline) -> str | None:
        """Where the group is taking the instance, as IMDS says now. None if it does not answer."""
        try:
            target = read_notice(self.aws.imds, deadline.at_most(2), with_spot=False)[0]
        except AgentError:
            return None
        if target or self.last_target() is None:
            self._keep("target", target)
        return target

    def last_target(self) -> str | None:
        target: str | None = self._known("target")
        return target

    def is_tagged(self, deadline: Deadline) -> bool | None:
        """Whether anything names a group, without a call to an API. None if IMDS shows no tags."""
        if self._known("group"):
            return True
        if tags := read_imds_tags(self.aws, [GROUP_TAG], deadline):
            self._keep("group", tags[GROUP_TAG])
        return None if tags is None else bool(tags)

    def heartbeat(self, hook: str, deadline: Deadline) -> bool:
        """Tells whether the hook is open."""
        request = {"AutoScalingGroupName": self.group(deadline), "InstanceId": self.instance_id(deadline)}
        try:
            self.call("record_lifecycle_action_heartbeat", deadline, LifecycleHookName=hook, **request)
        except AgentError as error:
            if NOT_OPEN in error.message:
                return False
            raise
        return True

    def signal_stack(self, stack: str, resource: str, status: str, deadline: Deadline) -> None:
        route = Route(self.aws.own_region(deadline), or_role=True)
        signal_resource(self.aws, route, stack, resource, self.instance_id(deadline), status, deadline)

    def returns_to_pool(self, deadline: Deadline) -> bool:
        """Whether a scale-in may put the instance in a warm pool, from which its launch hook fires again."""
        reply = self.call("describe_warm_pool", deadline, AutoScalingGroupName=self.group(deadline), MaxRecords=1)
        return bool(reply.get("WarmPoolConfiguration", {}).get("InstanceReusePolicy", {}).get("ReuseOnScaleIn"))

    def seems_in_group(self) -> bool:
        return bool(self._known("group") or self.last_target())

    def instance_id(self, deadline: Deadline) -> str:
        return self.aws.instance.identity(deadline.at_most(3)).id

    def call(self, operation: str, deadline: Deadline, **request: Any) -> Any:
        """After a throttled call, no other is made for a while, by any thread or by the guard."""
        region = self.aws.own_region(deadline.at_most(3))
        throttle = _Throttle(*self._known("throttle") or ())
        if deadline.clock.now() < throttle.until:
            raise Throttled("aws_error", throttle.message, throttle.hint)
        try:
            reply = self.aws.call("autoscaling", operation, deadline, region=region, **request)
        except Throttled as error:
            timeout = min((Hook(*fields).timeout for fields in self._known("hooks") or ()), default=None)
            until = deadline.clock.now() + throttle_pause(throttle.refusals + 1, timeout, self._jitter())
            self._keep("throttle", _Throttle(throttle.refusals + 1, until, error.message, error.hint))
            raise
        if throttle.refusals:
            self._keep("throttle", _Throttle())
        return reply

    def _once(self, name: str, look: Callable[[], Any], deadline: Deadline) -> Any:
        # Another thread may be asking already. Half the time is kept for a try of our own.
        if name in self._asking:
            deadline.clock.wait(lambda: name not in self._asking, deadline.remaining() / 2)
        if not self._known(name):
            self._asking.add(name)
            try:
                if (found := look()) or found == []:
                    self._keep(name, found)
            finally:
                self._asking.discard(name)
        return self._found.get(name)

    def _known(self, name: str) -> Any:
        if name not in self._found and self._store:  # the runner may have found it since the guard began
            saved = self._store.recall("found")
            if isinstance(saved, dict) and name in saved:
                self._found[name] = saved[name]
        return self._found.get(name)

    def _keep(self, name: str, value: Any) -> None:
        with self._keeping:
            if self._found.get(name) != value:
                self._found[name] = value
                if self._store:
                    saved = self._store.recall("found")
                    self._store.remember("found", {**(saved if isinstance(saved, dict) else {}), **self._found})
