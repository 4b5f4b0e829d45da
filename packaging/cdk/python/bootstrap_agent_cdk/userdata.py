"""Puts the agent's line in the group's userdata."""

from __future__ import annotations

import re
from typing import Callable, cast

import jsii
from aws_cdk import CfnResource, Fn, IStableStringProducer, Lazy
from aws_cdk.aws_autoscaling import AutoScalingGroup, CfnAutoScalingGroup
from aws_cdk.aws_ec2 import LaunchTemplate, MultipartBody, MultipartUserData, UserData
from constructs import Construct, IValidation

_SHELL_SCRIPT = re.compile(r"#! *(\S*/)?(env +(-S +)?)?(ba|da|k|z)?sh(\s|$)")
_CALLS_THE_AGENT = re.compile(r"(?m)^[^#\n]*bootstrap-agent +run\b")
# This child of a launch template says that its userdata has the line.
_MARKER = "BootstrapAgentLine"


def check_one_launch_template(resource: CfnAutoScalingGroup) -> None:
    """An instance of another template would not run the agent, so the hook would abandon it."""
    mixed = resource.mixed_instances_policy
    overrides = mixed.launch_template.overrides if mixed else None
    if any(override.launch_template_specification for override in overrides or []):
        raise ValueError(
            f"{resource.node.path}: Bootstrap takes a group with one launch template: add the agent by hand"
        )


def run_first(owner: Construct, group: AutoScalingGroup, line: str) -> None:
    """Make the line the first command of the group's userdata, whatever is added to that later."""
    user_data = group.user_data
    holder, property_path = _user_data_holder(group)
    if holder.node.try_find_child(_MARKER):
        raise ValueError(f"{holder.node.path}: it has a Bootstrap already: give each group its own launch template")
    Construct(holder, _MARKER)

    if isinstance(user_data, MultipartUserData):
        # cloud-init runs scripts in the order of their names.
        content_type = 'text/x-shellscript; name="00-bootstrap-agent"'
        user_data.add_part(MultipartBody.from_raw_body(content_type=content_type, body=f"#!/bin/sh\n{line}"))
        return

    # UserData can only append, so the rendered script is changed in the resource that holds it.
    script = Lazy.string(_WithFirstCommand(user_data, line))
    holder.add_property_override(property_path, Fn.base64(script))
    owner.node.add_validation(_Validation(lambda: _script_problems(user_data.render())))


def run_last(owner: Construct, group: AutoScalingGroup, line: str) -> None:
    """Make the line the last command of the group's userdata."""
    group.add_user_data(line)
    problem = "userdata that is added after Bootstrap would never run: add it earlier, or make it a step"
    owner.node.add_validation(_Validation(lambda: [] if group.user_data.render().endswith(line) else [problem]))


def _user_data_holder(group: AutoScalingGroup) -> tuple[CfnResource, str]:
    """Return the resource that holds the group's userdata, and the path of that property."""
    launch_configuration = group.node.try_find_child("LaunchConfig")
    if launch_configuration:
        return cast(CfnResource, launch_configuration), "UserData"

    # The group does not show its launch template, so that is found by its id.
    resource = cast(CfnAutoScalingGroup, group.node.default_child)
    mixed = resource.mixed_instances_policy
    specification = mixed.launch_template.launch_template_specification if mixed else resource.launch_template
    for construct in group.node.root.node.find_all():
        if isinstance(construct, LaunchTemplate) and construct.launch_template_id == specification.launch_template_id:
            return cast(CfnResource, construct.node.default_child), "LaunchTemplateData.UserData"
    raise ValueError(f"{group.node.path}: its launch template is not in this app: add the agent by hand")


def _script_problems(script: str) -> list[str]:
    if not _SHELL_SCRIPT.match(script):
        return ["the userdata does not begin with a shell's #! line: make it a part of an ec2.MultipartUserData"]
    if _CALLS_THE_AGENT.search(script):
        return ["the userdata already calls `bootstrap-agent run`: remove that line, as Bootstrap adds its own"]
    return []


@jsii.implements(IStableStringProducer)
class _WithFirstCommand:
    def __init__(self, user_data: UserData, line: str) -> None:
        self._user_data = user_data
        self._line = line

    def produce(self) -> str:
        first_line, *rest = self._user_data.render().split("\n")
        return "\n".join([first_line, self._line, *rest])


@jsii.implements(IValidation)
class _Validation:
    def __init__(self, find_problems: Callable[[], list[str]]) -> None:
        self._find_problems = find_problems

    def validate(self) -> list[str]:
        return self._find_problems()
