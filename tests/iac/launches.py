"""What a deployed group gives to each instance, and a boot with just that."""

import json
from typing import NamedTuple

from harness.cloud_init import start_cloud_init

from agent.tools.simulator import Hook

ACCOUNT = "123456789012"
REGION = "us-east-1"
IN_ACCOUNT = ["--account", ACCOUNT, "--region", REGION]


class Launch(NamedTuple):
    userdata: str
    statements: list
    hooks: list


def hook_from(fields):
    """CloudFormation and the API give a hook's fields the same names."""
    assert fields["LifecycleTransition"] == "autoscaling:EC2_INSTANCE_LAUNCHING"
    return Hook(fields["LifecycleHookName"], "launch", fields["HeartbeatTimeout"], fields["DefaultResult"])


def join_group(aws, launch, state=None):
    """Put the instance in the launch's group, under its role. The launch template does not show tags in IMDS."""
    aws.policy = {"Statement": launch.statements}
    aws.instance.tags_in_imds = False
    return aws.add_group("web", launch.hooks, state=state)


def boot(host, userdata, *, app_exit_code):
    """Run the userdata under cloud-init, on an image whose `start-app` exits with that code."""
    app = host.directory / "start-app"
    app.write_text(f'#!/bin/sh\ntouch "$WORK/started"\nexit {app_exit_code}\n')
    app.chmod(0o755)
    return start_cloud_init(host, userdata, PATH=f"{host.directory}:{host.env['PATH']}")


def denied(aws):
    return [call.action for call in aws.calls if call.denied]


def printed_statements(host, *arguments):
    result = host.agent("policy", *arguments)
    assert result.code == 0, result.output
    return json.loads(result.stdout)["Statement"]


def grants(statements):
    """Return all that the statements allow, in a form that does not depend on how they are grouped."""
    found = set()
    for statement in statements:
        condition = json.dumps(statement.get("Condition"), sort_keys=True)
        for action in _as_list(statement["Action"]):
            for resource in _as_list(statement["Resource"]):
                found.add((statement["Effect"], action, resource, condition))
    return found


def _as_list(value):
    return value if isinstance(value, list) else [value]
