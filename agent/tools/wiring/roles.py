"""Gathers the statements of an instance's role, from wherever the template gives them."""

from __future__ import annotations

from typing import NamedTuple

from agent.config.problems import Position
from agent.tools.wiring.launchers import Launcher
from agent.tools.wiring.resources import MANAGED_POLICY, PROFILE, ROLE, Resource, Resources
from agent.tools.wiring.symbols import symbol
from agent.tools.wiring.values import Value


class Role(NamedTuple):
    name: str  # This is empty if the instance has no role.
    position: Position
    statements: list[Value]
    unread: list[str]  # These are its managed policies that are not in the template.
    # These policies refer to the group or the instance, so CloudFormation makes them only once that is complete.
    late_policies: dict[str, list[Value]]
    boundary: Value | None = None


def role_of(launcher: Launcher, resources: Resources) -> Role | None:
    """Return None if the profile or its role is outside the template."""
    if launcher.profile.is_absent:
        return Role(name="", position=launcher.profile.position, statements=[], unread=[], late_policies={})
    profile = resources.find(PROFILE, launcher.profile)
    references = profile.properties["Roles"].as_list() if profile else []
    role = resources.find(ROLE, references[0]) if references else None
    if not role:
        return None

    statements = []
    for inline in role.properties["Policies"].as_list():
        statements += _statements_in(inline)

    unread = []
    policies = _policies_naming(role, resources)
    for arn in role.properties["ManagedPolicyArns"].as_list():
        managed = resources.find(MANAGED_POLICY, arn)
        if managed:
            policies.append(managed)
        else:
            unread.append(arn.string.rpartition("/")[2])

    late_policies = {}
    for policy in policies:
        own_statements = _statements_in(policy.properties)
        statements += own_statements
        if _depends_on(policy, own_statements, launcher.owner):
            late_policies[policy.id] = own_statements

    boundary = role.properties["PermissionsBoundary"]
    return Role(role.id, role.position, statements, unread, late_policies, None if boundary.is_absent else boundary)


def _policies_naming(role: Resource, resources: Resources) -> list[Resource]:
    policies = []
    for policy in resources.of_type("AWS::IAM::Policy", "AWS::IAM::RolePolicy", MANAGED_POLICY):
        references = policy.properties["Roles"].or_else(policy.properties["RoleName"])
        names_role = any(role.is_named_by(reference) for reference in references.strings())
        if names_role and resources.is_created(policy):
            policies.append(policy)
    return policies


def _statements_in(policy: Value) -> list[Value]:
    return policy["PolicyDocument"]["Statement"].as_list()


def _depends_on(policy: Resource, statements: list[Value], owner: Resource) -> bool:
    if owner.id in policy.body["DependsOn"].strings():
        return True
    references = (symbol(owner.id), symbol(f"{owner.id}.AutoScalingGroupARN"))
    for statement in statements:
        arns = " ".join(statement["Resource"].strings())
        if any(reference in arns for reference in references):
            return True
    return False
