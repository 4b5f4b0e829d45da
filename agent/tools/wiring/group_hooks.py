"""Finds a group's lifecycle hooks in a template, and tells which of them the agent would answer."""

from __future__ import annotations

from typing import NamedTuple

from agent.signals import discovery
from agent.tools.wiring.resources import HOOK, Resource, Resources
from agent.tools.wiring.symbols import is_known
from agent.tools.wiring.values import Value

LAUNCHING = "autoscaling:EC2_INSTANCE_LAUNCHING"
TERMINATING = "autoscaling:EC2_INSTANCE_TERMINATING"


class TemplateHook(NamedTuple):
    settings: Value
    resource: Resource | None = None  # This is None for a hook in the group's own list.

    @property
    def name(self) -> Value:
        return self.settings["LifecycleHookName"]

    @property
    def label(self) -> str:
        """Return what a message calls it: its name, or else its logical id."""
        if self.name.string:
            return self.name.string
        return self.resource.id if self.resource else ""

    @property
    def transition(self) -> str:
        return self.settings["LifecycleTransition"].string

    @property
    def is_launch(self) -> bool:
        return self.transition == LAUNCHING

    @property
    def default_result(self) -> str:
        return self.settings["DefaultResult"].string or "ABANDON"

    def is_claimed(self, patterns: tuple[str, ...]) -> bool | None:
        """Return whether the agent answers it, or None if that cannot be told."""
        resource = self.resource
        if resource and any(resource.is_named_by(pattern) for pattern in patterns):
            return True
        name = self.name.string
        if name and discovery.claims(discovery.Hook(name, self.is_launch), patterns):
            return True
        # CloudFormation makes up a name for a hook that has none.
        are_all_known = bool(name) and all(is_known(text) for text in (name, *patterns))
        return False if are_all_known else None


class HooksByOwner(NamedTuple):
    ours: list[TemplateHook]  # The agent answers these.
    others: list[TemplateHook]
    unclear: list[TemplateHook]  # Whose these are rests on a name that only a deployment knows.


def hooks_of(group: Resource, resources: Resources) -> list[TemplateHook]:
    hooks = [TemplateHook(item) for item in group.properties["LifecycleHookSpecificationList"].as_list()]
    for resource in resources.of_type(HOOK):
        is_for_group = group.is_named_by(resource.properties["AutoScalingGroupName"].string)
        if is_for_group and resources.is_created(resource):
            hooks.append(TemplateHook(resource.properties, resource))
    return hooks


def by_owner(hooks: list[TemplateHook], transition: str, patterns: tuple[str, ...]) -> HooksByOwner:
    """Divide the hooks of one transition. CodeDeploy answers its own, so those are left out."""
    result = HooksByOwner(ours=[], others=[], unclear=[])
    for hook in hooks:
        if hook.transition != transition or discovery.is_codedeploys(hook.name.string):
            continue
        is_claimed = hook.is_claimed(patterns)
        if is_claimed is None:
            result.unclear.append(hook)
        elif is_claimed:
            result.ours.append(hook)
        else:
            result.others.append(hook)
    return result
