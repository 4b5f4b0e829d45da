"""The wait for a load balancer outlives the userdata that started it, so it needs a unit of its own."""

import pytest

from .harness.verdicts import assert_success


def wait_for_register(machine):
    def has_answer():
        steps = machine.status()["phases"].get("register", {}).get("steps", [])
        return any("initial" in step["detail"] for step in steps)

    machine.wait_until(has_answer, "the balancer's first answer")


@pytest.mark.parametrize("flavour", ["pip_alone"])
def test_the_wait_for_a_balancer_outlasts_cloud_init_and_a_reboot(machine, aws):
    balancer = aws.add_balancer()
    aws.group.add_peer()
    machine.configure("steps: [{run: 'true'}]")
    machine.boot()
    machine.wait_for_cloud_init()
    wait_for_register(machine)
    assert [result for _, result in aws.group.results] == ["CONTINUE"]

    machine.reboot()
    assert aws.stack.signals == []
    balancer.set_health(aws.instance.id, "healthy")

    assert_success(machine, aws)
    assert machine.status()["phases"]["register"]["state"] == "succeeded"
