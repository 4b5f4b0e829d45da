"""Checks the instance's role against what `policy` would print for its launch."""

from __future__ import annotations

from collections import defaultdict

from agent.tools.wiring.findings import Findings
from agent.tools.wiring.iam import Match, Need, allows, denies
from agent.tools.wiring.launch import Launch
from agent.tools.wiring.launchers import Launcher
from agent.tools.wiring.needs import RoleNeeds
from agent.tools.wiring.resources import Resources
from agent.tools.wiring.roles import Role, role_of

_COMPLETE = "autoscaling:CompleteLifecycleAction"
_FIND_HOOKS = "autoscaling:DescribeLifecycleHooks"
_FIND_GROUP = "autoscaling:DescribeAutoScalingInstances"
_READ_TAGS = "ec2:DescribeTags"


class RoleCheck:
    def __init__(self, launcher: Launcher, resources: Resources, launch: Launch, findings: Findings) -> None:
        self._launcher = launcher
        self._owner = launcher.owner
        self._launch = launch
        self._findings = findings
        self._role = role_of(launcher, resources)
        self._needs = RoleNeeds(launcher, launch, findings)

    def check(self, *, must_answer_hook: bool, is_awaited: bool) -> None:
        """`is_awaited` says that the stack waits for the agent's signal."""
        needs = list(self._needs.each())
        role = self._role
        if not needs:
            return
        if not role:
            advice = "compare it with what `bootstrap-agent policy` prints"
            message = f"the role, as it is not in this template: {advice}"
            self._findings.not_checked(self._launcher.profile.position, message)
            return
        if role.boundary:
            self._findings.not_checked(role.boundary.position, "what the PermissionsBoundary leaves of the role")

        denied = [need for need in needs if denies(role.statements, need) is Match.YES]
        others = [need for need in needs if need not in denied]
        lacking = [need for need in others if allows(role.statements, need) is Match.NO]
        granted = [need for need in others if need not in lacking]

        harms = self._harms({need.action for need in denied + lacking}, must_answer_hook, is_awaited)
        self._report(role, denied, harms, is_denied=True)
        self._report(role, lacking, harms, is_denied=False)
        self._report_unclear(role, granted)
        self._report_late_policies(role, granted)

    def _harms(self, refused: set[str], must_answer_hook: bool, is_awaited: bool) -> dict[str, str]:
        """Return the actions without which no launch can succeed, each with the reason."""
        launch = self._launch
        listening = launch.listening
        harms = {}
        if must_answer_hook:
            harms[_COMPLETE] = "so the agent cannot answer the launch hook"

        # The agent can do without each of these lookups if it learns the answer in another way.
        patterns = "".join(listening.hooks)
        has_wildcard = any(wildcard in patterns for wildcard in "*?[")
        is_hook_named = bool(patterns) and not has_wildcard
        if must_answer_hook and not is_hook_named and launch.is_config_known:
            harms[_FIND_HOOKS] = "so the agent cannot find the launch hook"
        if must_answer_hook and not self._may_read_tags():
            harms[_FIND_GROUP] = "so the agent cannot find its group, or answer the launch hook"
        is_stack_named = bool(listening.stack and listening.resource)
        if is_awaited and not is_stack_named and launch.is_config_known:
            harms[_READ_TAGS] = (
                "so without --stack and --resource, or InstanceMetadataTags, the agent cannot find the stack that waits"
            )
        return {action: harm for action, harm in harms.items() if action in refused}

    def _may_read_tags(self) -> bool:
        if self._launcher.may_have_imds_tags:
            return True
        assert self._role
        need = Need(_READ_TAGS, resource="*", condition={}, tags={}, aliases={})
        return allows(self._role.statements, need) is not Match.NO

    def _report(self, role: Role, needs: list[Need], harms: dict[str, str], *, is_denied: bool) -> None:
        if not role.name:
            subject = f"{self._owner.id} has no instance profile, so it lacks"
            fix = "give it a role that allows it"
        elif is_denied:
            subject = f"the role {role.name} is denied"
            fix = "narrow its Deny"
        else:
            subject = f"the role {role.name} lacks"
            fix = "allow it"

        # A policy that is not read may allow more, but cannot undo a Deny.
        unread = [] if is_denied else role.unread
        if unread:
            fix = f"{fix}, unless {' or '.join(unread)} does (a managed policy is not read offline)"

        for need in needs:
            if need.action in harms:
                message = f"{subject} {need.action}{self._on([need.resource])}, {harms[need.action]}: {fix}"
                self._findings.error(role.position, need.action, message, is_sure=not unread)

        lesser = [need for need in needs if need.action not in harms]
        for topic, what in self._described(lesser).items():
            message = f"{subject} {what}, which `bootstrap-agent policy` asks for: {fix}"
            self._findings.warn(role.position, topic, message)

    def _report_unclear(self, role: Role, needs: list[Need]) -> None:
        unclear = []
        for need in needs:
            if Match.MAYBE in (allows(role.statements, need), denies(role.statements, need)):
                unclear.append(need)

        for what in self._described(unclear).values():
            why = "that rests on a condition, or on a name that is not known here"
            self._findings.not_checked(role.position, f"whether the role {role.name} allows {what}, as {why}")

    def _report_late_policies(self, role: Role, needs: list[Need]) -> None:
        for name, late_statements in role.late_policies.items():
            early = [statement for statement in role.statements if statement not in late_statements]
            actions = sorted({need.action for need in needs if allows(early, need) is Match.NO})
            if not actions:
                continue
            message = (
                f"{name} depends on {self._owner.id}, so in a new stack the first instances lack "
                f"{', '.join(actions)}: scope it by the tag aws:cloudformation:stack-id, with no Ref or DependsOn"
            )
            self._findings.warn(late_statements[0].position, "late", message)

    def _described(self, needs: list[Need]) -> dict[str, str]:
        """Return a phrase for each set of actions that share resources, under a topic that no parameter changes."""
        actions_by_resource = defaultdict(list)
        for need in needs:
            actions_by_resource[need.resource].append(need.action)

        resources_by_actions = defaultdict(list)
        for resource, actions in actions_by_resource.items():
            resources_by_actions[", ".join(actions)].append(resource)
        return {actions: actions + self._on(resources) for actions, resources in resources_by_actions.items()}

    def _on(self, resources: list[str]) -> str:
        names = [f"the group {self._owner.id}" if arn == self._needs.group_arn else arn for arn in resources]
        return f" on {', '.join(names)}"
