"""A first step deletes site-packages. boto3 loads much on first use, and by then none of it is there."""

import os

import pytest
from harness import until
from harness.installation import Installation
from harness.verdicts import FAILURE, SUCCESS, heard

from agent.tools.simulator import Fault

SEED = os.environ.get("CRASH_SEED", "1")
# How the step ends, what the listeners hear, and what the marker holds.
ENDINGS = {
    "good": ("true", SUCCESS, "0\n"),
    "failing": ("exit 3", FAILURE, "1\n"),
    "killed": ("kill -9 $PPID", FAILURE, "1\n"),
}


@pytest.mark.parametrize("trouble", ["none", "refusals", "dead_proxy"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_everyone_hears_with_the_packages_gone(host, fleet, ending, trouble):
    command, verdict, marker = ENDINGS[ending]
    installation = Installation(host)
    fleet.instance.tags_in_imds = False
    fleet.s3.create("logs")
    config = {
        "evidence": "s3://logs/",
        "steps": [{"run": f"find {installation.packages} -maxdepth 1 -type l -delete; {command}"}],
    }
    if trouble == "refusals":
        fleet.inject(Fault("deny", "cloudformation", times=1))  # The role must then sign too.
        fleet.inject(Fault("throttle", "autoscaling", "CompleteLifecycleAction", times=1))
        fleet.inject(Fault("reset", "s3", times=1))
    if trouble == "dead_proxy":  # New clients must then be made.
        config["env"] = {"http_proxy": "http://127.0.0.1:9"}

    host.run(config, program=installation.program)

    assert not (installation.packages / "boto3").exists()
    assert heard(fleet) == verdict
    assert host.marker() == marker
    if verdict == FAILURE:
        until(lambda: f"{fleet.instance.id}/status.json" in fleet.s3.keys("logs"))
