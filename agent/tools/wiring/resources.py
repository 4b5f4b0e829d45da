"""A template's resources, and the ways in which one refers to another."""

from __future__ import annotations

from typing import NamedTuple

from agent.config.problems import Position
from agent.config.reader import Map
from agent.tools.wiring.resolver import Resolver, section
from agent.tools.wiring.symbols import symbol
from agent.tools.wiring.values import Value

GROUP = "AWS::AutoScaling::AutoScalingGroup"
INSTANCE = "AWS::EC2::Instance"
LAUNCH_TEMPLATE = "AWS::EC2::LaunchTemplate"
LAUNCH_CONFIGURATION = "AWS::AutoScaling::LaunchConfiguration"
HOOK = "AWS::AutoScaling::LifecycleHook"
PROFILE = "AWS::IAM::InstanceProfile"
ROLE = "AWS::IAM::Role"
MANAGED_POLICY = "AWS::IAM::ManagedPolicy"

# A resource of each of these types can be given a name with this property, and then be referred to by that.
_NAME_PROPERTIES = {
    GROUP: "AutoScalingGroupName",
    LAUNCH_TEMPLATE: "LaunchTemplateName",
    LAUNCH_CONFIGURATION: "LaunchConfigurationName",
    HOOK: "LifecycleHookName",
    PROFILE: "InstanceProfileName",
    ROLE: "RoleName",
}
_IDENTIFYING_ATTRIBUTES = ("Arn", "PolicyArn", "LaunchTemplateId")


class Resource(NamedTuple):
    id: str
    type: str
    position: Position
    body: Value

    @property
    def properties(self) -> Value:
        return self.body["Properties"]

    @property
    def given_name(self) -> str:
        if self.type not in _NAME_PROPERTIES:
            return ""
        return self.properties[_NAME_PROPERTIES[self.type]].string

    def is_named_by(self, reference: str) -> bool:
        symbols = [symbol(self.id), *(symbol(f"{self.id}.{attribute}") for attribute in _IDENTIFYING_ATTRIBUTES)]
        if reference in symbols:
            return True
        return bool(reference) and reference == self.given_name


class Resources:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self.by_id: dict[str, Resource] = {}

        written = section(resolver.top, "Resources")
        for name, body in written.items():
            if isinstance(body, Map) and isinstance(body.get("Type"), str):
                position = written.key_positions[name]
                self.by_id[name] = Resource(name, body["Type"], position, resolver.resolve(body, position))

    def of_type(self, *types: str) -> list[Resource]:
        """Return them all, whether or not their conditions hold."""
        return [resource for resource in self.by_id.values() if resource.type in types]

    def named_by(self, reference: str) -> list[Resource]:
        return [resource for resource in self.by_id.values() if resource.is_named_by(reference)]

    def is_created(self, resource: Resource) -> bool:
        condition = resource.body["Condition"]
        return condition.is_absent or self._resolver.holds(condition.string)

    def find(self, type: str, reference: Value) -> Resource | None:
        for resource in self.of_type(type):
            if resource.is_named_by(reference.string):
                return resource
        return None
