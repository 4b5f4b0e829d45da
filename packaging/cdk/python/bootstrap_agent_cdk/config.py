"""A config as an asset, and the policy that it needs."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path

from aws_cdk import Annotations, AssetStaging, Aws, FileAssetPackaging, Stack, Token
from aws_cdk.aws_iam import PolicyStatement
from constructs import Construct

from bootstrap_agent_cdk.policy import STACK_TAG


class ConfigAsset(Construct):
    """A config that is uploaded under a name of this construct's own, as all stacks share one bucket of assets."""

    def __init__(self, scope: Construct, id: str, file: str | Path) -> None:
        super().__init__(scope, id)
        stack = Stack.of(self)
        if Token.is_unresolved(stack.account) or Token.is_unresolved(stack.region):
            raise ValueError(
                f"{stack.node.path}: give the stack an `env`: a config's policy names its account and region"
            )

        self._file = str(file)
        self._staged = AssetStaging(self, "Staged", source_path=str(Path(file).absolute()))
        location = stack.synthesizer.add_file_asset(
            file_name=self._staged.relative_staged_path(stack),
            packaging=FileAssetPackaging.FILE,
            source_hash=f"{_top_stack(stack).stack_name}-{self.node.addr[-8:]}-{self._staged.asset_hash}",
        )
        self.url = location.s3_object_url
        self._every_version = f"{location.bucket_name}/{location.object_key.replace(self._staged.asset_hash, '*')}"

    def statements(self, policy_flags: Sequence[str]) -> list[PolicyStatement]:
        """Return what an instance needs in order to read this config and to run it."""
        # In an update or a rollback, an older launch template boots its own config under today's role.
        read_the_config = PolicyStatement(
            sid="ReadTheConfig",
            actions=["s3:GetObject"],
            resources=[f"arn:{Aws.PARTITION}:s3:::{self._every_version}"],
        )
        return [*self._printed_statements(policy_flags), read_the_config]

    def _printed_statements(self, policy_flags: Sequence[str]) -> list[PolicyStatement]:
        stack = Stack.of(self)
        # The staged copy stands alone, as it will in S3, so a relative `include` fails here and not at boot.
        staged = self._staged.absolute_staged_path
        scope = ["--account", stack.account, "--region", stack.region, "--group-tag", f"{STACK_TAG}={Aws.STACK_ID}"]
        try:
            result = subprocess.run(
                ["bootstrap-agent", "policy", staged, *scope, *policy_flags], capture_output=True, text=True
            )
        except OSError as error:
            raise ValueError(f"no policy for {self._file}: install bootstrap-agent on the PATH ({error})") from None
        if result.returncode != 0:
            raise ValueError(f"no policy for {self._file}:\n{result.stderr.replace(staged, self._file)}")

        for note in result.stderr.splitlines():
            # The note on --source does not apply, as the config's own address is granted beside these statements.
            if "--source" not in note:
                Annotations.of(self).add_info(note)
        return [PolicyStatement.from_json(statement) for statement in json.loads(result.stdout)["Statement"]]


def _top_stack(stack: Stack) -> Stack:
    """A nested stack's own name is not known at synthesis."""
    return _top_stack(stack.nested_stack_parent) if stack.nested_stack_parent else stack
