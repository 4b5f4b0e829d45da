"""Finds the userdata and the instance profile with which each group and instance of a template is started."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from agent.tools.wiring.resources import GROUP, INSTANCE, LAUNCH_CONFIGURATION, LAUNCH_TEMPLATE, Resource, Resources
from agent.tools.wiring.values import Value


class Launcher(NamedTuple):
    """What one kind of instance is started with."""

    owner: Resource  # This is a group or an instance, or else a launch template that neither uses.
    userdata: Value
    profile: Value
    imds_tags: Value
    source: Resource | None  # This holds those settings. It is None if they are outside the template.
    version: Value | None = None  # This is the version of the launch template that is asked for.

    @property
    def may_have_imds_tags(self) -> bool:
        return self.imds_tags.string == "enabled" or self.imds_tags.is_unknown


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

    for specification in _template_specifications(properties):
        launcher = _launcher_from(group, _launch_template(specification, resources), specification)
        yield launcher._replace(version=specification["Version"])


def _template_specifications(group_properties: Value) -> list[Value]:
    """Return each reference to a launch template that the group uses, once."""
    mixed = group_properties["MixedInstancesPolicy"]["LaunchTemplate"]
    main = group_properties["LaunchTemplate"].or_else(mixed["LaunchTemplateSpecification"])

    by_position = {}
    for override in mixed["Overrides"].as_list():
        # An override that has no launch template of its own takes the main one.
        specification = override["LaunchTemplateSpecification"].or_else(main)
        by_position[specification.position] = specification
    return list(by_position.values()) or [main]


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
