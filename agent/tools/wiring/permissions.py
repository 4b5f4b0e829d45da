"""Checks the instance's role against what `policy` would print for its launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from agent.config.plan import Plan, Step
from agent.tools.policy import Fleet, Policy
from agent.tools.wiring.findings import Findings
from agent.tools.wiring.iam import Match, Need, allows, denies
from agent.tools.wiring.launch import Launch
from agent.tools.wiring.resources import GROUP, Launcher, Resources
from agent.tools.wiring.roles import Role, role_of
from agent.tools.wiring.symbols import ACCOUNT, PARTITION, REGION, STACK_ID, STACK_NAME, symbol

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
        self._may_have_imds_tags = launcher.imds_tags.string == "enabled" or launcher.imds_tags.is_unknown
        # CloudFormation begins a name that it makes up with the stack's name and the logical id.
        self._group_name = self._owner.given_name or f"{STACK_NAME}-{self._owner.id}-{symbol('random')}"
        self._group_arn = self._fleet().arn(
            "autoscaling", f"autoScalingGroup:*:autoScalingGroupName/{self._group_name}"
        )

    def check(self, *, must_answer_hook: bool, is_awaited: bool) -> None:
        needs = list(self._needs())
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

    def _needs(self) -> Iterator[Need]:
        policy = Policy(self._launch.config._replace(plan=self._plan()), self._launch.names, self._fleet())
        for gap in policy.gaps:
            message = f"a permission that the launch needs, as {gap.error.message}"
            self._findings.not_checked(self._launch.position_of(), message)
        evidence = self._launch.listening.evidence
        if evidence and not evidence.startswith("s3://"):
            message = f"the permission to write to {evidence}, as its bucket is not known here"
            self._findings.not_checked(self._launch.position_of("--evidence"), message)

        aliases = {
            symbol(self._owner.id): self._group_name,
            symbol(f"{self._owner.id}.AutoScalingGroupARN"): self._group_arn,
        }
        for statement in policy.statements:
            actions = [action for action in statement["Action"] if self._is_used(action, statement["Sid"])]
            for action in actions:
                tags = self._group_tags() if action.startswith("autoscaling:") else {}
                for resource in statement["Resource"]:
                    yield Need(action, resource, statement.get("Condition", {}), tags, aliases)

    def _is_used(self, action: str, sid: str) -> bool:
        """`policy` cannot see the group, and so allows for both kinds of load balancer."""
        is_for_a_step = sid.startswith("Call")
        if is_for_a_step or not action.startswith("elasticloadbalancing:"):
            return True
        kind = "TargetGroupARNs" if "Target" in action else "LoadBalancerNames"
        properties = self._owner.properties
        return bool(properties[kind].as_list() or properties["TrafficSources"].as_list())

    def _fleet(self) -> Fleet:
        launch = self._launch
        evidence = launch.listening.evidence
        return Fleet(
            partition=PARTITION,
            region=REGION,
            account=ACCOUNT,
            groups=(self._group_name,),
            in_group=self._owner.type == GROUP,
            tags_in_imds=self._may_have_imds_tags,
            source=launch.source if launch.source.startswith("s3://") else "",
            evidence=evidence if evidence.startswith("s3://") else "",
            report_only=launch.is_report_only,
        )

    def _plan(self) -> Plan:
        """`policy` reads only a config, so what the flags of `run` override is written into this copy."""
        plan = self._launch.config.plan
        listening = self._launch.listening
        names = {"stack": listening.stack, "resource": listening.resource}
        stack: Any = {key: name for key, name in names.items() if name}
        if not listening.cloudformation:
            stack = "false"

        signals = {**(plan.settings.get("signals") or {}), "cloudformation": stack}
        signals["lifecycle"] = "true" if listening.lifecycle else "false"
        settings = {**plan.settings, "signals": signals, "on_failure": listening.on_failure}
        sections = {name: [self._offline(step) for step in steps] for name, steps in plan.sections.items()}
        return Plan(settings, sections)

    def _offline(self, step: Step) -> Step:
        """`policy` would download a template, to find the lookups in it."""
        if step.kind != "fetch" or "template" not in step.options:
            return step
        message = f'the permissions for any lookups in the template that step "{step.name}" fetches'
        self._findings.not_checked(self._launch.position_of(), message)
        return step._replace(options={key: value for key, value in step.options.items() if key != "template"})

    def _group_tags(self) -> dict[str, str]:
        tags = {tag["Key"].string: tag["Value"].string for tag in self._owner.properties["Tags"].as_list()}
        tags["aws:cloudformation:stack-name"] = STACK_NAME
        tags["aws:cloudformation:stack-id"] = STACK_ID
        tags["aws:cloudformation:logical-id"] = self._owner.id
        return tags

    def _harms(self, refused: set[str], must_answer_hook: bool, is_awaited: bool) -> dict[str, str]:
        """Return the actions without which no launch can succeed, each with the reason."""
        launch = self._launch
        listening = launch.listening
        harms = {}
        if must_answer_hook:
            harms[_COMPLETE] = "so the agent cannot answer the launch hook"

        # The agent can do without each of these lookups if it learns the answer in another way.
        patterns = "".join(listening.hooks)
        is_hook_named = bool(patterns) and not set(patterns) & set("*?[")
        if must_answer_hook and not is_hook_named and launch.is_config_known:
            harms[_FIND_HOOKS] = "so the agent cannot find the launch hook"
        if must_answer_hook and not self._may_have_imds_tags and not self._may_read_tags():
            harms[_FIND_GROUP] = "so the agent cannot find its group, or answer the launch hook"
        is_stack_named = bool(listening.stack and listening.resource)
        if is_awaited and not is_stack_named and launch.is_config_known:
            harms[_READ_TAGS] = (
                "so without --stack and --resource, or InstanceMetadataTags, the agent cannot find the stack that waits"
            )
        return {action: harm for action, harm in harms.items() if action in refused}

    def _may_read_tags(self) -> bool:
        assert self._role
        return allows(self._role.statements, Need(_READ_TAGS, "*", {}, {}, {})) is not Match.NO

    def _report(self, role: Role, needs: list[Need], harms: dict[str, str], *, is_denied: bool) -> None:
        subject = f"the role {role.name} {'is denied' if is_denied else 'lacks'}"
        fix = "narrow its Deny" if is_denied else "allow it"
        if not role.name:
            subject = f"{self._owner.id} has no instance profile, so it lacks"
            fix = "give it a role that allows it"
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
        def is_unclear(need: Need) -> bool:
            return Match.MAYBE in (allows(role.statements, need), denies(role.statements, need))

        for what in self._described(list(filter(is_unclear, needs))).values():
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
        names = [f"the group {self._owner.id}" if arn == self._group_arn else arn for arn in resources]
        return f" on {', '.join(names)}"
