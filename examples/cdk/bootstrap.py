"""A construct that lets an Auto Scaling group's instances serve only once bootstrap-agent has succeeded."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path

import jsii
from aws_cdk import Annotations, Aws, Duration, Stack, Stage, Token
from aws_cdk import aws_autoscaling as autoscaling
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_iam as iam
from aws_cdk import aws_s3_assets as assets
from constructs import Construct, IValidation


class Bootstrap(Construct):
    """Gives `group` a launch hook, signal timeouts, a policy, and userdata that runs `config`.

    `timeout` is how long the stack waits for a signal: keep it above the boot plus the config's `deadline`.
    `policy_flags` go to `bootstrap-agent policy`, which must be on the PATH.
    """

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        group: autoscaling.AutoScalingGroup,
        config: str | Path,
        timeout: Duration,
        policy_flags: Sequence[str] = (),
    ) -> None:
        super().__init__(scope, id)
        resource = group.node.default_child
        asset = assets.Asset(self, "Config", path=str(config))
        statements = [*self._least_policy(asset, config, policy_flags), self._read_every_config(asset)]
        self.policy = iam.Policy(self, "Policy", roles=[group.role], statements=statements)
        # The first instances need the policy, so nothing in it may refer to the group.
        resource.node.add_dependency(self.policy)

        _add_hook(resource)
        _wait_for_signals(resource, timeout)
        command = (
            f"exec bootstrap-agent run {asset.s3_object_url} --stack {Aws.STACK_NAME} --resource {resource.logical_id}"
        )
        group.add_user_data(command)
        self.node.add_validation(_EndsWith(group.user_data, command))

    def _least_policy(self, asset: assets.Asset, config: str | Path, flags: Sequence[str]) -> list[iam.PolicyStatement]:
        stack = Stack.of(self)
        if Token.is_unresolved(stack.account) or Token.is_unresolved(stack.region):
            raise ValueError(f"{stack.node.path}: give the stack an `env`: the policy names its account and region")

        # The staged copy stands alone, as it will in S3, so a relative `include` fails here and not at boot.
        staged = Path(Stage.of(self).outdir, asset.asset_path)
        command = ["bootstrap-agent", "policy", str(staged), "--account", stack.account, "--region", stack.region]
        command += ["--group-tag", f"aws:cloudformation:stack-id={Aws.STACK_ID}", *flags]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0:
            raise ValueError(f"no policy for {config}:\n{result.stderr.replace(str(staged), str(config))}")

        for note in result.stderr.splitlines():
            if "--source" not in note:  # The config's own address is granted below.
                Annotations.of(self).add_info(note)
        return [iam.PolicyStatement.from_json(statement) for statement in json.loads(result.stdout)["Statement"]]

    def _read_every_config(self, asset: assets.Asset) -> iam.PolicyStatement:
        """Grant older configs too: in an update or a rollback, an older launch template boots under today's role."""
        keys = asset.s3_object_key.replace(asset.asset_hash, "*")
        if keys.startswith("*"):
            Annotations.of(self).add_warning_v2(
                "bootstrap-agent:sharedAssets",
                f"instances can read every stack's {keys} assets: give this stack's synthesizer a bucket_prefix",
            )
        return iam.PolicyStatement(
            sid="ReadTheConfig", actions=["s3:GetObject"], resources=[asset.bucket.arn_for_objects(keys)]
        )


def _add_hook(resource: autoscaling.CfnAutoScalingGroup) -> None:
    # group.add_lifecycle_hook() would make a resource of its own, which comes too late for the first instances.
    hook = autoscaling.CfnAutoScalingGroup.LifecycleHookSpecificationProperty(
        lifecycle_hook_name="bootstrap-launch",
        lifecycle_transition="autoscaling:EC2_INSTANCE_LAUNCHING",
        heartbeat_timeout=300,
        default_result="ABANDON",
    )
    resource.lifecycle_hook_specification_list = [*(resource.lifecycle_hook_specification_list or []), hook]


def _wait_for_signals(resource: autoscaling.CfnAutoScalingGroup, timeout: Duration) -> None:
    if timeout.to_seconds() > 3600:
        raise ValueError("timeout: a rolling update waits for an hour at most")
    # These are overrides, so that the rest of the group's own policies is kept.
    resource.add_override("CreationPolicy.ResourceSignal.Count", resource.desired_capacity or resource.min_size)
    resource.add_override("CreationPolicy.ResourceSignal.Timeout", timeout.to_iso_string())
    resource.add_override("UpdatePolicy.AutoScalingRollingUpdate.WaitOnResourceSignals", True)
    resource.add_override("UpdatePolicy.AutoScalingRollingUpdate.PauseTime", timeout.to_iso_string())


@jsii.implements(IValidation)
class _EndsWith:
    def __init__(self, user_data: ec2.UserData, command: str) -> None:
        self._user_data = user_data
        self._command = command

    def validate(self) -> list[str]:
        if self._user_data.render().endswith(self._command):
            return []
        return ["userdata that is added after Bootstrap would never run: add it earlier, or make it a step"]
