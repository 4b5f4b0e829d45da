"""Templates, read as CloudFormation would deploy them."""

import base64
import json
import re

from cfnlint.decode import cfn_yaml
from iac.launches import ACCOUNT, REGION, Launch, hook_from

GROUP = "AWS::AutoScaling::AutoScalingGroup"


class Template:
    def __init__(self, path):
        self.path = path
        self.resources = json.loads(json.dumps(cfn_yaml.load(str(path))))["Resources"]
        self.group_id, self.group = self.only(GROUP)

    def of_type(self, *types):
        return {name: resource for name, resource in self.resources.items() if resource["Type"] in types}

    def only(self, *types):
        [found] = self.of_type(*types).items()
        return found

    @property
    def rolling_update(self):
        return self.group.get("UpdatePolicy", {}).get("AutoScalingRollingUpdate")

    def deploy(self, aws):
        """Make the stack in the simulated AWS, and return what its group launches."""
        stack = aws.add_stack("web", self.group_id)
        values = {
            "AWS::Partition": "aws",
            "AWS::Region": REGION,
            "AWS::AccountId": ACCOUNT,
            "AWS::StackName": stack.name,
            "AWS::StackId": stack.id,
        }
        _, holder = self.only("AWS::EC2::LaunchTemplate", "AWS::AutoScaling::LaunchConfiguration")
        data = holder["Properties"].get("LaunchTemplateData", holder["Properties"])
        hooks = self.group["Properties"].get("LifecycleHookSpecificationList", [])
        userdata = base64.b64decode(_resolved(data["UserData"], values)).decode()
        return Launch(userdata, self.statements(values), [hook_from(hook) for hook in hooks])

    def statements(self, values):
        role_id, _ = self.only("AWS::IAM::Role")
        statements = []
        for policy in self.of_type("AWS::IAM::Policy").values():
            assert policy["Properties"]["Roles"] == [{"Ref": role_id}]
            statements += _resolved(policy["Properties"]["PolicyDocument"]["Statement"], values)
        return statements


class HandWritten(Template):
    """A template whose role may name `managed_policies`, which has the statements for each ARN."""

    def __init__(self, path, managed_policies):
        super().__init__(path)
        self._managed_policies = managed_policies

    def statements(self, values):
        _, role = self.only("AWS::IAM::Role")
        statements = []
        for arn in _resolved(role["Properties"].get("ManagedPolicyArns", []), values):
            statements += self._managed_policies[arn]
        return statements


class Synthesised(Template):
    """A stack as `cdk deploy` would find it."""

    def __init__(self, folder):
        error = folder / "error"
        assert not error.exists(), error.read_text()
        super().__init__(folder / "web.template.json")
        self.folder = folder

    def deploy(self, aws):
        for asset in json.loads((self.folder / "web.assets.json").read_text())["files"].values():
            [to] = asset["destinations"].values()
            aws.s3.put(to["bucketName"], to["objectKey"], (self.folder / asset["source"]["path"]).read_bytes())
        return super().deploy(aws)


def _resolved(node, values):
    """A reference to anything but `values`, such as the group, is an error."""
    if isinstance(node, list):
        return [_resolved(each, values) for each in node]
    if not isinstance(node, dict):
        return node
    if "Ref" in node:
        return values[node["Ref"]]
    if "Fn::Base64" in node:
        return base64.b64encode(_resolved(node["Fn::Base64"], values).encode()).decode()
    if "Fn::Sub" in node:
        return re.sub(r"\$\{(.+?)\}", lambda match: values[match[1]], node["Fn::Sub"])
    if "Fn::Join" in node:
        separator, parts = node["Fn::Join"]
        return separator.join(_resolved(parts, values))
    return {key: _resolved(value, values) for key, value in node.items()}
