"""OpenTofu with the real AWS provider, whose only endpoint is moto on loopback."""

import base64
import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import boto3
from iac.launches import REGION, Launch, hook_from
from iac.page import REPOSITORY

# Go sends every request that is not for loopback to the proxy, and nothing listens on this port.
NO_OTHER_ADDRESS = "http://127.0.0.1:9"


class Deployed(NamedTuple):
    """A group as it is in moto."""

    launch: Launch

    def deploy(self, aws):
        return self.launch


class Workspace:
    """A folder for a configuration, with a clone's module in it."""

    def __init__(self, folder, moto_url):
        self.folder = folder
        self._moto_url = moto_url
        self._session = boto3.session.Session("testing", "testing", region_name=REGION)
        self._program = shutil.which("tofu")
        assert self._program, "run these tests with `make check`, which installs OpenTofu"
        shutil.copytree(REPOSITORY / "packaging/terraform", folder / "bootstrap-agent/packaging/terraform")

        # With an override there is no `init`, and no command takes the checksum of so large a provider.
        tools = Path(self._program).parents[1]
        [provider] = tools.glob("plugins/*/hashicorp/aws/*/*/")
        settings = folder / "tofurc"
        settings.write_text(f'provider_installation {{\n dev_overrides {{ "hashicorp/aws" = "{provider}" }}\n}}\n')
        self._variables = {
            "HOME": str(folder),
            "PATH": os.defpath,
            "TF_CLI_CONFIG_FILE": str(settings),
            "CHECKPOINT_DISABLE": "1",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_REGION": REGION,
            "AWS_ENDPOINT_URL": moto_url,
            "AWS_EC2_METADATA_DISABLED": "true",
            "HTTP_PROXY": NO_OTHER_ADDRESS,
            "HTTPS_PROXY": NO_OTHER_ADDRESS,
        }

    def run(self, command, files, *flags):
        """Write the files, run a command, and return its messages."""
        for name, text in files.items():
            (self.folder / name).write_text(text)
        got = self._tofu("get")
        assert got.returncode == 0, got.stderr
        result = self._tofu(command, "-json", "-input=false", *flags)
        assert result.stdout, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    def plan(self, files):
        return planned_actions(self.run("plan", files))

    def apply(self, files):
        return planned_actions(self.run("apply", files, "-auto-approve"))

    def saved_plan(self):
        return json.loads(self._tofu("show", "-json", "plan").stdout)

    def deployed(self, name):
        """Read back what the group launches. Its name, and that of its role, begin with `name`."""
        autoscaling = self._client("autoscaling")
        groups = autoscaling.describe_auto_scaling_groups()["AutoScalingGroups"]
        [group] = [each for each in groups if each["AutoScalingGroupName"].startswith(name)]
        hooks = autoscaling.describe_lifecycle_hooks(AutoScalingGroupName=group["AutoScalingGroupName"])

        template = group["LaunchTemplate"]
        [version] = self._client("ec2").describe_launch_template_versions(
            LaunchTemplateId=template["LaunchTemplateId"], Versions=[template["Version"]]
        )["LaunchTemplateVersions"]
        userdata = base64.b64decode(version["LaunchTemplateData"]["UserData"]).decode()

        iam = self._client("iam")
        [role] = [each["RoleName"] for each in iam.list_roles()["Roles"] if each["RoleName"].startswith(name)]
        statements = []
        for policy in iam.list_role_policies(RoleName=role)["PolicyNames"]:
            statements += iam.get_role_policy(RoleName=role, PolicyName=policy)["PolicyDocument"]["Statement"]
        return Deployed(Launch(userdata, statements, [hook_from(hook) for hook in hooks["LifecycleHooks"]]))

    def _client(self, service):
        return self._session.client(service, endpoint_url=self._moto_url)

    def _tofu(self, *arguments):
        return subprocess.run(
            [self._program, *arguments], cwd=self.folder, env=self._variables, capture_output=True, text=True
        )


def errors_in(messages):
    return [message["diagnostic"] for message in messages if message["@level"] == "error" and "diagnostic" in message]


def planned_actions(messages):
    """Return the action, such as "update" or "replace", for the address of each resource that changes."""
    assert errors_in(messages) == []
    changes = [message["change"] for message in messages if message["type"] == "planned_change"]
    return {change["resource"]["addr"]: change["action"] for change in changes}
