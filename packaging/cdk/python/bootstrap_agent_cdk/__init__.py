"""A CDK construct that adds bootstrap-agent to an Auto Scaling group. The TypeScript one makes the same template."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, cast, get_args

from aws_cdk import Aws, Duration
from aws_cdk.aws_autoscaling import AutoScalingGroup, CfnAutoScalingGroup
from aws_cdk.aws_iam import Policy
from constructs import Construct

from bootstrap_agent_cdk.config import ConfigAsset
from bootstrap_agent_cdk.group import add_hook, keep_instances_in_service, roll_by_default, wait_for_signals
from bootstrap_agent_cdk.policy import evidence_statement, statements_without_config
from bootstrap_agent_cdk.userdata import check_one_launch_template, run_first, run_last

__all__ = ["Bootstrap"]

Stage = Literal["observe", "enforce", "hook"]


class Bootstrap(Construct):
    """Adds bootstrap-agent to a group: its line in the userdata, its policy, the stack's waits and the launch hook.

    :param stage: "observe" only reports. "enforce" tells the stack, and removes an instance whose boot failed.
        "hook" also holds each instance back until its verdict. On a group that exists, move one stage at a time.
    :param evidence: Where each instance leaves its report, for `bootstrap-agent fleet`: s3://BUCKET/PREFIX/.
    :param flags: More arguments for `bootstrap-agent run`, one word to an item.
    :param timeout: How long the stack waits for a signal, by default 40 minutes.
        Keep it above the instance's start plus the agent's deadline.
    :param config: A config to run. Synthesis then calls `bootstrap-agent policy`, which must be on the PATH.
        Without one, the agent judges the userdata that the group has.
    :param policy_flags: More arguments for `bootstrap-agent policy`, with a config.
    """

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        group: AutoScalingGroup,
        stage: Stage,
        evidence: str | None = None,
        flags: Sequence[str] = (),
        timeout: Duration | None = None,
        config: str | Path | None = None,
        policy_flags: Sequence[str] = (),
    ) -> None:
        super().__init__(scope, id)
        timeout = timeout or Duration.minutes(40)
        _check_arguments(stage, flags, timeout)
        resource = cast(CfnAutoScalingGroup, group.node.default_child)
        check_one_launch_template(resource)

        self.policy = Policy(self, "Policy", roles=[group.role])
        # The first instances need the policy, so nothing in it may refer to the group.
        resource.node.add_dependency(self.policy)
        if evidence:
            self.policy.add_statements(evidence_statement(evidence))

        run_flags = _run_flags(stage, evidence, flags)
        if config:
            asset = ConfigAsset(self, "Config", config)
            self.policy.add_statements(*asset.statements(policy_flags))
            command = shlex.join(["bootstrap-agent", "run", asset.url, *run_flags])
            command += f" --stack {Aws.STACK_NAME} --resource {resource.logical_id}"
            if stage == "observe":
                # The script keeps its exit code and its EXIT trap, which is where the CDK puts cfn-signal.
                run_last(self, group, f'code=$?; {command} || true; exit "$code"')
            else:
                run_last(self, group, f"exec {command}")
                # "observe" awaits no signals, so there this would replace every instance before the first had booted.
                roll_by_default(resource)
        else:
            self.policy.add_statements(*statements_without_config())
            run_first(self, group, shlex.join(["bootstrap-agent", "run", "--after-cloud-init", *run_flags]))

        keep_instances_in_service(group, resource)
        if stage != "observe":
            wait_for_signals(resource, timeout)
        if stage == "hook":
            add_hook(resource)


def _check_arguments(stage: str, flags: Sequence[str], timeout: Duration) -> None:
    if stage not in get_args(Stage):
        raise ValueError(f"stage: it must be observe, enforce or hook, not {stage}")
    if isinstance(flags, str):
        raise ValueError("flags: give a list, with one word to an item")
    if any(flag.startswith(("--report-only", "--evidence")) for flag in flags):
        raise ValueError("flags: set stage in place of --report-only, and evidence in place of --evidence")
    if timeout.to_seconds() > 3600:
        raise ValueError("timeout: a rolling update waits for an hour at most")


def _run_flags(stage: str, evidence: str | None, more_flags: Sequence[str]) -> list[str]:
    flags = []
    if stage == "observe":
        flags.append("--report-only")
    if evidence:
        flags += ["--evidence", evidence]
    return [*flags, *more_flags]
