"""Finds the stack, the group and the hooks. What is found is saved, so the guard need not ask IMDS again."""

from __future__ import annotations

import contextlib
import fnmatch
import json
import threading
from collections import defaultdict
from pathlib import Path
from typing import Any, Callable, NamedTuple

from agent.aws.connection import Aws
from agent.aws.tags import read_imds_tags, read_tags
from agent.deadline import Deadline
from agent.errors import AgentError, Denied
from agent.host.durable import write_file

_STACK_TAGS = [
    "aws:cloudformation:stack-name",
    "aws:cloudformation:stack-id",
    "aws:cloudformation:logical-id",
]
_GROUP_TAG = "aws:autoscaling:groupName"
# For a hook whose timeout cannot be read: the shortest that AWS allows.
SHORTEST_HOOK_SECONDS = 30


class Hook(NamedTuple):
    name: str
    launch: bool
    timeout: float = SHORTEST_HOOK_SECONDS
    default_result: str = ""


def is_codedeploys(name: str) -> bool:
    return name.lower().startswith("codedeploy-managed-")


def claims(hook: Hook, patterns: tuple[str, ...]) -> bool:
    if is_codedeploys(hook.name):
        return False
    if patterns:
        return any(fnmatch.fnmatchcase(hook.name, pattern) for pattern in patterns)
    return "bootstrap" in hook.name.lower()


class Discovery:
    """Each method makes one attempt. None means that we looked and found nothing; an error, that we could not look."""

    def __init__(self, aws: Aws, saved_at: Path | None) -> None:
        self._aws, self._saved_at = aws, saved_at
        self._found: dict[str, Any] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        with contextlib.suppress(OSError, ValueError, TypeError):
            self._found = dict(json.loads(saved_at.read_bytes())) if saved_at else {}

    def stack(self, deadline: Deadline) -> tuple[str, str] | None:
        """The stack's name and the logical id."""

        def look() -> list[str] | None:
            name, arn, resource = map(read_tags(self._aws, _STACK_TAGS, deadline).get, _STACK_TAGS)
            return [name or arn or "", resource] if (name or arn) and resource else None

        found = self._once("stack", look)
        return (found[0], found[1]) if found else None

    def group(self, deadline: Deadline) -> str | None:
        def look() -> str | None:
            tags = read_imds_tags(self._aws, [_GROUP_TAG], deadline)
            if tags:
                return tags[_GROUP_TAG]
            try:
                return self._membership(deadline).get("AutoScalingGroupName")
            except AgentError as error:
                if tags is not None and not self.target(deadline):
                    return None  # IMDS has said twice that there is none
                with contextlib.suppress(AgentError):
                    if isinstance(error, Denied) and (tags := read_tags(self._aws, [_GROUP_TAG], deadline)):
                        return tags[_GROUP_TAG]
                raise

        name: str | None = self._once("group", look)
        return name

    def hooks(self, launch: bool, patterns: tuple[str, ...], deadline: Deadline) -> tuple[list[Hook], list[Hook]]:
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

        try:
            hooks = [Hook(*fields) for fields in self._once("hooks", look) or []]
        except Denied:
            if not patterns or any(set(pattern) & set("*?[") for pattern in patterns):
                raise
            hooks = [Hook(name, launch) for name in patterns]
        hooks = [hook for hook in hooks if hook.launch == launch]
        return [h for h in hooks if claims(h, patterns)], [h for h in hooks if not claims(h, patterns)]

    def state(self, deadline: Deadline) -> str:
        """The current lifecycle state. Empty if the role may not ask, or the group does not list us."""
        try:
            return self._membership(deadline).get("LifecycleState", "")
        except Denied:
            return ""

    def target(self, deadline: Deadline) -> str:
        """Where the group is taking the instance; the last answer, if IMDS has gone."""
        with contextlib.suppress(AgentError):
            path = "autoscaling/target-lifecycle-state"
            if target := self._aws.imds.text(path, deadline.at_most(2), quiet=True):
                self._keep("target", target.strip())
        return str(self._found.get("target", ""))

    def destination(self, deadline: Deadline) -> str:
        """The target. IMDS may be late with it, and then the current state shows a warm pool."""
        target = self.target(deadline)
        with contextlib.suppress(AgentError):
            in_group = not target and (self.seems_in_group() or read_imds_tags(self._aws, [_GROUP_TAG], deadline))
            if in_group and self.state(deadline).startswith("Warmed:"):
                return "Warmed:"
        return target

    def returns_to_pool(self, deadline: Deadline) -> bool:
        """Whether a scale-in may put the instance in a warm pool, from which its launch hook fires again."""
        reply = self.call("describe_warm_pool", deadline, AutoScalingGroupName=self.group(deadline), MaxRecords=1)
        return bool(reply.get("WarmPoolConfiguration", {}).get("InstanceReusePolicy", {}).get("ReuseOnScaleIn"))

    def seems_in_group(self) -> bool:
        return bool(self._found.get("group") or self._found.get("target"))

    def instance_id(self, deadline: Deadline) -> str:
        return self._aws.instance.identity(deadline.at_most(3)).id

    def call(self, operation: str, deadline: Deadline, **request: Any) -> Any:
        region = self._aws.own_region(deadline.at_most(3))
        return self._aws.call("autoscaling", operation, deadline, region=region, **request)

    def _membership(self, deadline: Deadline) -> dict[str, str]:
        reply = self.call("describe_auto_scaling_instances", deadline, InstanceIds=[self.instance_id(deadline)])
        return next(iter(reply.get("AutoScalingInstances", [])), {})

    def _once(self, name: str, look: Callable[[], Any]) -> Any:
        with self._locks[name]:
            if not self._found.get(name) and (found := look()):
                self._keep(name, found)
            return self._found.get(name)

    def _keep(self, name: str, value: Any) -> None:
        with self._locks[""], contextlib.suppress(OSError):
            if self._found.get(name) != value:
                self._found[name] = value
                if self._saved_at:
                    write_file(self._saved_at, json.dumps(self._found).encode(), 0o600, sync=False)
