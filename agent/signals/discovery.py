"""Finds the stack, the group and the hooks, and makes the signals' calls to them.

What is found is saved, so that the guard need not ask again.
"""

from __future__ import annotations

import fnmatch
import random
from typing import Any, Callable, NamedTuple

from agent.aws.balancers import Balancers
from agent.aws.cloudformation import Route, call, resource_detail, signal_resource
from agent.aws.connection import Aws
from agent.aws.group import Membership, read_description, read_group_tag, read_membership
from agent.aws.instance import NoCredentials, read_notice
from agent.aws.tags import GROUP_TAG, read_tags
from agent.deadline import Deadline
from agent.errors import AgentError, Denied, Throttled
from agent.promise.group_description import Balancer, GroupDescription
from agent.promise.pace import throttle_pause
from agent.signals.findings import Findings
from agent.state.store import Store

# This is the shortest timeout that AWS allows. It is assumed for a hook whose own cannot be read.
SHORTEST_HOOK_SECONDS = 30
# Auto Scaling's error has these words if the hook is not waiting for this instance.
NOT_OPEN = "No active Lifecycle Action"

_STACK_NAME_TAG = "aws:cloudformation:stack-name"
_STACK_ARN_TAG = "aws:cloudformation:stack-id"
_RESOURCE_TAG = "aws:cloudformation:logical-id"
_TARGET_SECONDS = 2
_IDENTITY_SECONDS = 3
_DENIAL_SECONDS = 60  # A denial is believed for this long. After that, a new policy may have come into force.
_WILDCARDS = "*?["


class Hook(NamedTuple):
    name: str
    launch: bool
    timeout: float = SHORTEST_HOOK_SECONDS
    default_result: str = ""


class Hooks(NamedTuple):
    ours: list[Hook]
    others: list[Hook]


class _Throttle(NamedTuple):
    """The pause after a throttled call, and the error to give until it is over."""

    times_in_a_row: int = 0
    until: float = 0
    message: str = ""
    hint: str = ""


def is_codedeploys(name: str) -> bool:
    return name.lower().startswith("codedeploy-managed-")


def claims(hook: Hook, patterns: tuple[str, ...]) -> bool:
    """Tell whether the hook is ours to answer."""
    if is_codedeploys(hook.name):
        return False
    if patterns:
        return any(fnmatch.fnmatchcase(hook.name, pattern) for pattern in patterns)
    return "bootstrap" in hook.name.lower()


class Discovery:
    """Each method makes one try. An empty answer means that nothing was found; an error, that it could not ask."""

    def __init__(self, aws: Aws, store: Store | None, jitter: Callable[[], float] = random.random) -> None:
        self.aws = aws
        self.balancers = Balancers(aws)
        self._findings = Findings(store)
        self._jitter = jitter

    def instance_id(self, deadline: Deadline) -> str:
        return self.aws.instance.identity(deadline.at_most(_IDENTITY_SECONDS)).id

    # These are about the stack.

    def stack(self, deadline: Deadline) -> tuple[str, str] | None:
        """Return the stack's name and the resource's logical id."""
        names = self._findings.get_or_fetch("stack", lambda: self._fetch_stack(deadline), deadline)
        if not names:
            return None
        stack, resource = names
        return stack, resource

    def signal_stack(self, stack: str, resource: str, status: str, deadline: Deadline) -> None:
        route = Route(self.aws.own_region(deadline), or_role=True)
        signal_resource(self.aws, route, stack, resource, self.instance_id(deadline), status, deadline)

    def is_group_at_rest(self, stack: str, resource: str, deadline: Deadline) -> bool:
        """Tell whether that resource is the instance's own group, and is neither being created nor updated."""
        route = Route(self.aws.own_region(deadline), or_role=True)
        reply = call(self.aws, route, "DescribeStackResource", deadline, StackName=stack, LogicalResourceId=resource)
        detail = resource_detail(reply)
        is_own_group = detail.get("PhysicalResourceId") == self.group(deadline)
        return is_own_group and str(detail.get("ResourceStatus")).endswith("_COMPLETE")

    def _fetch_stack(self, deadline: Deadline) -> list[str] | None:
        tags = read_tags(self.aws, [_STACK_NAME_TAG, _STACK_ARN_TAG, _RESOURCE_TAG], deadline)
        stack = tags.get(_STACK_NAME_TAG) or tags.get(_STACK_ARN_TAG)
        resource = tags.get(_RESOURCE_TAG)
        if not stack or not resource:
            return None
        return [stack, resource]

    # These are about the group.

    def group(self, deadline: Deadline) -> str | None:
        name: str | None = self._findings.get_or_fetch("group", lambda: self._fetch_group(deadline), deadline)
        return name

    def membership(self, deadline: Deadline) -> Membership:
        membership = read_membership(self.call, self.instance_id(deadline), deadline)
        if membership.group:
            self._findings.keep("group", membership.group)
        return membership

    def state(self, deadline: Deadline) -> str | None:
        """Return the instance's lifecycle state, or None if the role may not ask."""
        try:
            return self.membership(deadline).lifecycle_state
        except Denied:
            return None

    def target(self, deadline: Deadline) -> str | None:
        """Return where the group is taking the instance, as IMDS says now, or None if IMDS does not answer."""
        try:
            target, _spot = read_notice(self.aws.imds, deadline.at_most(_TARGET_SECONDS), with_spot=False)
        except AgentError:
            return None

        # An empty answer never replaces a target that was seen before.
        if target or self.last_target() is None:
            self._findings.keep("target", target)
        return target

    def last_target(self) -> str | None:
        target: str | None = self._findings.get("target")
        return target

    def is_tagged(self, deadline: Deadline) -> bool | None:
        """Tell, without a call to an API, whether anything names a group. Return None if IMDS shows no tags."""
        if self._findings.get("group"):
            return True

        name = read_group_tag(self.aws, deadline)
        if name is None:
            return None
        if name:
            self._findings.keep("group", name)
        return bool(name)

    def seems_in_group(self) -> bool:
        return bool(self._findings.get("group") or self.last_target())

    def describe_group(self, deadline: Deadline) -> GroupDescription | None:
        """Ask how the group stands now. Return None if the instance has no group, or the group is gone."""
        name = self.group(deadline)
        if not name:
            return None
        return read_description(self.call, name, deadline)

    def group_settings(self, deadline: Deadline) -> GroupDescription | None:
        """Like `describe_group`, but it asks once in a run. So it leaves out the capacity and the members."""
        denial = self._findings.get("settings_denied")
        if denial and deadline.clock.now() < denial["until"]:
            raise Denied(denial["code"], denial["message"])

        saved = self._findings.get_or_fetch("settings", lambda: self._fetch_settings(deadline), deadline)
        if not saved:
            return None
        return GroupDescription(
            balancers=tuple(Balancer(balancer_id) for balancer_id in saved["balancers"]),
            retains_abandoned=saved["retains_abandoned"],
            return_state=saved["return_state"],
            suspended=tuple(saved["suspended"]),
        )

    @property
    def has_group_settings(self) -> bool:
        return bool(self._findings.get("settings"))

    def _fetch_settings(self, deadline: Deadline) -> dict[str, Any] | None:
        try:
            group = self.describe_group(deadline)
        except NoCredentials:
            raise  # This costs no call, and the role may yet come. So it is not remembered.
        except Denied as error:
            until = deadline.clock.now() + _DENIAL_SECONDS
            self._findings.keep("settings_denied", {"until": until, "code": error.code, "message": error.message})
            raise

        if group is None:
            return None
        return {
            "balancers": [balancer.id for balancer in group.balancers],
            "retains_abandoned": group.retains_abandoned,
            "return_state": group.return_state,
            "suspended": list(group.suspended),
        }

    @property
    def group_may_call_again(self) -> bool:
        """Whether a hook or a warm pool may start a phase after the launch. That is assumed until it is ruled out."""
        return not self.knows_if_group_calls_again or bool(self._findings.get("calls_again"))

    @property
    def knows_if_group_calls_again(self) -> bool:
        return self._findings.get("calls_again") is not None

    def note_calls_again(self, answer: bool) -> None:
        self._findings.keep("calls_again", answer)

    def _fetch_group(self, deadline: Deadline) -> str | None:
        tag = read_group_tag(self.aws, deadline)
        if tag:
            return tag

        try:
            return self.membership(deadline).group
        except AgentError as error:
            # If IMDS shows neither the tag nor a target state, there is no group to have asked.
            if tag == "" and self._has_never_had_target(deadline):
                return None
            if isinstance(error, (Denied, Throttled)):
                tag = self._group_tag_from_ec2(deadline)
                if tag:
                    return tag
            raise

    def _has_never_had_target(self, deadline: Deadline) -> bool:
        target = self.target(deadline)
        return target == "" and not self.last_target()

    def _group_tag_from_ec2(self, deadline: Deadline) -> str | None:
        """EC2 has permissions and limits of its own, so it may answer where Auto Scaling did not."""
        try:
            return read_tags(self.aws, [GROUP_TAG], deadline).get(GROUP_TAG)
        except AgentError:
            return None

    # These are about the hooks.

    def hooks(self, launch: bool, patterns: tuple[str, ...], deadline: Deadline, *, to_answer: bool = False) -> Hooks:
        """Return the group's launch hooks, or else its termination hooks."""
        ours = []
        others = []
        for hook in self._all_hooks(launch, patterns, deadline, to_answer):
            if hook.launch != launch:
                continue
            if claims(hook, patterns):
                ours.append(hook)
            else:
                others.append(hook)
        return Hooks(ours, others)

    def known_hooks(self) -> list[Hook] | None:
        """Return all the group's hooks, with no call. It is None if Auto Scaling has not listed them."""
        saved = self._findings.get("hooks")
        return None if saved is None else _hooks_from_json(saved)

    def heartbeat(self, hook: str, deadline: Deadline) -> bool:
        """Send a heartbeat, and tell whether the hook is open."""
        group = self.group(deadline)
        instance_id = self.instance_id(deadline)
        try:
            self.call(
                "record_lifecycle_action_heartbeat",
                deadline,
                LifecycleHookName=hook,
                AutoScalingGroupName=group,
                InstanceId=instance_id,
            )
        except AgentError as error:
            if NOT_OPEN in error.message:
                return False
            raise
        return True

    def _all_hooks(self, launch: bool, patterns: tuple[str, ...], deadline: Deadline, to_answer: bool) -> list[Hook]:
        named_hooks = _hooks_named_in_full(launch, patterns)
        known = self._findings.get("hooks")

        # Under throttling, a lookup would use up the call that the answer needs, and names are enough for an answer.
        if named_hooks and to_answer and self.was_throttled and not known:
            return named_hooks

        # A group that had no hooks is asked again only if one was named, as that one may just be late.
        if known == [] and not patterns:
            return []

        try:
            listed = self._findings.get_or_fetch("hooks", lambda: self._fetch_hooks(deadline), deadline)
        except Denied:
            if named_hooks:
                return named_hooks
            raise
        return _hooks_from_json(listed)

    def _fetch_hooks(self, deadline: Deadline) -> list[Hook]:
        reply = self.call("describe_lifecycle_hooks", deadline, AutoScalingGroupName=self.group(deadline))
        return [_hook_from_reply(entry) for entry in reply.get("LifecycleHooks", [])]

    # These pace the calls to Auto Scaling.

    @property
    def was_throttled(self) -> bool:
        return bool(self._findings.get("throttle"))

    def call(self, operation: str, deadline: Deadline, **request: Any) -> Any:
        """Call Auto Scaling. After a throttled call, no other is made for a while, by any thread or by the guard."""
        region = self.aws.own_region(deadline.at_most(_IDENTITY_SECONDS))
        throttle = self._last_throttle()
        if deadline.clock.now() < throttle.until:
            raise Throttled("aws_error", throttle.message, throttle.hint)

        try:
            reply = self.aws.call("autoscaling", operation, deadline, region=region, **request)
        except Throttled as error:
            self._begin_pause(error, throttle.times_in_a_row + 1, deadline)
            raise

        if throttle.times_in_a_row:
            self._findings.keep("throttle", _Throttle())
        return reply

    def _last_throttle(self) -> _Throttle:
        fields = self._findings.get("throttle")
        return _Throttle(*fields) if fields else _Throttle()

    def _begin_pause(self, error: Throttled, times_in_a_row: int, deadline: Deadline) -> None:
        hooks = _hooks_from_json(self._findings.get("hooks"))
        shortest_timeout = min((hook.timeout for hook in hooks), default=None)
        until = deadline.clock.now() + throttle_pause(times_in_a_row, shortest_timeout, self._jitter())
        self._findings.keep("throttle", _Throttle(times_in_a_row, until, error.message, error.hint))


def _hooks_named_in_full(launch: bool, patterns: tuple[str, ...]) -> list[Hook]:
    """Return the hooks that the patterns name, or none if any pattern has a wildcard."""
    for pattern in patterns:
        if any(wildcard in pattern for wildcard in _WILDCARDS):
            return []
    return [Hook(name, launch) for name in patterns]


def _hook_from_reply(entry: dict[str, Any]) -> Hook:
    return Hook(
        name=entry["LifecycleHookName"],
        launch=entry.get("LifecycleTransition", "").endswith("LAUNCHING"),
        timeout=entry.get("HeartbeatTimeout") or SHORTEST_HOOK_SECONDS,
        default_result=entry.get("DefaultResult", ""),
    )


def _hooks_from_json(saved: list[Any] | None) -> list[Hook]:
    return [Hook(*fields) for fields in saved or []]
