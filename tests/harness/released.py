"""The surroundings in which a release's state and fingerprints were recorded, and in which they are checked."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

from agent.tools.simulator import Hook

FOLDER = Path(__file__).parents[1] / "released"
HOOKS = [Hook("bootstrap-launch"), Hook("bootstrap-drain", "terminate")]
WORK = "/recorded-work"  # This stands for the $WORK of the host that was recorded.
BUCKET = "logs"
EVIDENCE = f"s3://{BUCKET}/boot/"
EXAMPLES = sorted(FOLDER.glob("examples/*.yaml"))
# These fix all that would otherwise depend on the machine or the instance.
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
    # The simulator is at another port each time.
    for request in host.state.glob("runs/*/request.json"):
        text = re.sub(r"http://127\.0\.0\.1:\d+", host.env["AWS_ENDPOINT_URL"], request.read_text())
        request.write_text(text.replace(WORK, str(host.work)))


def cut_down_to(old, new):
    """The new value without the keys that the old one lacks, as a later release may add keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: cut_down_to(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [cut_down_to(*pair) for pair in zip(old, new)]
    return new


def assert_status_is(host, path):
    printed = json.loads(path.read_text())
    status = host.status()
    assert cut_down_to(printed, status) == printed
    assert status["phases"].keys() == printed["phases"].keys()


def open_whole(host, standing):
    """Give the host the state in that folder, and check that `status` says what the release's did."""
    restore(host, standing / "state")
    assert_status_is(host, standing / "status.json")


def put_inputs(aws):
    for name in _OBJECTS:
        bucket, _, key = name.partition("/")
        aws.s3.put(bucket, key, name.encode())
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
