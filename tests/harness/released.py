"""The surroundings in which a release's state and fingerprints were recorded, and in which they are checked."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

from agent.tools.simulator import Hook

FOLDER = Path(__file__).parents[1] / "released"
HOOKS = [Hook("bootstrap-launch"), Hook("bootstrap-drain", "terminate")]
EXAMPLES = sorted(FOLDER.glob("examples/*.yaml"))
# All that would otherwise depend on the machine or the instance.
_FACTS = {"host.arch": "x86_64", "instance.region": "us-east-1", "tag.Stage": "prod", "home": "/srv/demo"}
_OBJECTS = [
    "acme-config/web/nginx.conf",
    "acme-releases/buildkite-agent/3.87.0/linux-x86_64.tar.gz",
    "acme-releases/web/1.4.2/web-x86_64.tar.gz",
    "aws-codedeploy-us-east-1/latest/codedeploy-agent.noarch.rpm",
    "demo-config/settings.json",
    "demo-releases/app.tar.gz",
]


def restore(host, state):
    """Give the host that state, as it would find it after a power cut."""
    shutil.copytree(state, host.state)
    for request in host.state.glob("runs/*/request.json"):  # the simulator is at another port each time
        request.write_text(re.sub(r"http://127\.0\.0\.1:\d+", host.env["AWS_ENDPOINT_URL"], request.read_text()))


def put_inputs(aws):
    for name in _OBJECTS:
        aws.s3.put(*name.split("/", 1), name.encode())
    aws.parameters.put("/prod/web/release", f"1.4.2:{'a' * 64}")
    aws.parameters.put("/prod/orders/db-host", "orders.db.internal")
    aws.parameters.put("/ci/agent-token", "a-token", secure=True)
    # A parameter's date and a secret's random id are parts of the digest.
    for versions in aws.parameters.versions.values():
        versions[0] = dataclasses.replace(versions[0], modified=1_700_000_000.0)
    for number, name in enumerate(["prod/db", "prod/orders/db", "prod/web/db"]):
        aws.secrets.put(name, json.dumps({"password": "a-password"}))
        (version,) = aws.secrets.versions[name]
        aws.secrets.versions[name] = [dataclasses.replace(version, id=f"00000000-0000-4000-8000-{number:012}")]


def fingerprint(host, aws, config, **options):
    flags = [f"--var={name}={value}" for name, value in _FACTS.items()]
    result = host.agent("fingerprint", config, *flags, env=aws.user_credentials, **options)
    assert result.code == 0, result.output
    return result.stdout.strip()
