"""The ECS and EKS examples, as they stand, beside stand-ins for those clusters' own agents."""

import pytest

from ..harness.outcomes import published
from ..harness.verdicts import assert_success, verdicts_tried
from ..harness.wheels import CHECKOUT
from .case import Case, boot
from .images import ECS, EKS, UNREACHABLE


@pytest.mark.parametrize(
    ("example", "image"), [("ecs/userdata.sh", ECS), ("eks/userdata.mime", EKS)], ids=["ecs", "eks"]
)
def test_the_launch_ends_only_when_the_host_has_joined(machine, aws, debian, example, image):
    userdata = (CHECKOUT / "examples" / example).read_text()
    boot(machine, debian, Case(userdata, image={**image, UNREACHABLE: ""}))
    machine.wait_for_file("/var/lib/bootstrap-agent/status.json")

    def is_at_its_last_step():
        steps = published(machine)["steps"]
        return steps and steps[-1]["kind"] == "ready" and steps[-1]["state"] == "running"

    machine.wait_until(is_at_its_last_step, "the wait for the cluster")
    assert verdicts_tried(aws) == set()
    machine.run(f"rm {UNREACHABLE}")

    assert_success(machine, aws)
    assert published(machine)["warnings"] == []
