"""A template's resources, and which of them start instances with which userdata."""

from __future__ import annotations

from collections.abc import Iterator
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

    def is_created(self, resource: Resource) -> bool:
        condition = resource.body["Condition"]
        return condition.is_absent or self._resolver.holds(condition.string)

    def find(self, type: str, reference: Value) -> Resource | None:
        for resource in self.of_type(type):
            if resource.is_named_by(reference.string):
                return resource
        return None


class Launcher(NamedTuple):
    """What one kind of instance is started with."""

    owner: Resource  # This is a group or an instance, or else a launch template that neither uses.
    userdata: Value
    profile: Value
    imds_tags: Value
    source: Resource | None  # This holds those settings. It is None if they are outside the template.
    version: Value | None = None  # This is the version of the launch template that is asked for.


def launchers_of(owner: Resource, resources: Resources) -> list[Launcher]:
    if owner.type == GROUP:
        return list(_launchers_of_group(owner, resources))
    if owner.type == INSTANCE:
        return [_launcher_of_instance(owner, resources)]
    return [_launcher(owner, owner)]


def _launchers_of_group(group: Resource, resources: Resources) -> Iterator[Launcher]:
    properties = group.properties
    configuration = properties["LaunchConfigurationName"]
    if not configuration.is_absent:
        yield _launcher_from(group, resources.find(LAUNCH_CONFIGURATION, configuration), configuration)
        return

    mixed = properties["MixedInstancesPolicy"]["LaunchTemplate"]
    main = properties["LaunchTemplate"].or_else(mixed["LaunchTemplateSpecification"])
    specifications = [override["LaunchTemplateSpecification"] for override in mixed["Overrides"].as_list()]
    # An override that has no launch template of its own takes the main one.
    used = {each.position: each for each in [own.or_else(main) for own in specifications] or [main]}
    for specification in used.values():
        launcher = _launcher_from(group, _launch_template(specification, resources), specification)
        yield launcher._replace(version=specification["Version"])


def _launcher_of_instance(instance: Resource, resources: Resources) -> Launcher:
    """An instance's own properties override those of its launch template."""
    own = _launcher(instance, instance)
    specification = instance.properties["LaunchTemplate"]
    if specification.is_absent:
        return own

    inherited = _launcher_from(instance, _launch_template(specification, resources), specification)
    return Launcher(
        instance,
        own.userdata.or_else(inherited.userdata),
        own.profile.or_else(inherited.profile),
        own.imds_tags.or_else(inherited.imds_tags),
        inherited.source if own.userdata.is_absent else instance,
    )


def _launch_template(specification: Value, resources: Resources) -> Resource | None:
    reference = specification["LaunchTemplateId"].or_else(specification["LaunchTemplateName"])
    return resources.find(LAUNCH_TEMPLATE, reference)


def _launcher_from(owner: Resource, source: Resource | None, reference: Value) -> Launcher:
    if source:
        return _launcher(owner, source)
    unknown = reference.unknown()
    return Launcher(owner, unknown, unknown, unknown, None)


def _launcher(owner: Resource, source: Resource) -> Launcher:
    settings = source.properties
    profile = settings["IamInstanceProfile"]
    if source.type == LAUNCH_TEMPLATE:
        settings = settings["LaunchTemplateData"]
        profile = settings["IamInstanceProfile"]["Arn"].or_else(settings["IamInstanceProfile"]["Name"])
    return Launcher(owner, settings["UserData"], profile, settings["MetadataOptions"]["InstanceMetadataTags"], source)
