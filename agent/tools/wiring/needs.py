"""Lists what `bootstrap-agent policy` would ask of the role, for a launch that a template describes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from agent.config.plan import Plan, Step
from agent.tools.policy import Fleet, Policy
from agent.tools.wiring.findings import Findings
from agent.tools.wiring.iam import Need
from agent.tools.wiring.launch import Launch
from agent.tools.wiring.launchers import Launcher
from agent.tools.wiring.resources import GROUP
from agent.tools.wiring.symbols import ACCOUNT, PARTITION, REGION, STACK_ID, STACK_NAME, symbol


class RoleNeeds:
    def __init__(self, launcher: Launcher, launch: Launch, findings: Findings) -> None:
        self._launcher = launcher
        self._owner = launcher.owner
        self._launch = launch
        self._findings = findings
        # CloudFormation begins a name that it makes up with the stack's name and the logical id.
        self._group_name = self._owner.given_name or f"{STACK_NAME}-{self._owner.id}-{symbol('random')}"
        self.group_arn = self._fleet().arn("autoscaling", f"autoScalingGroup:*:autoScalingGroupName/{self._group_name}")

    def each(self) -> Iterator[Need]:
        """Yield one need for each action on each resource. What cannot be worked out is noted in the findings."""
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
            symbol(f"{self._owner.id}.AutoScalingGroupARN"): self.group_arn,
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
            tags_in_imds=self._launcher.may_have_imds_tags,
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
