"""Later phases on the model's clock, where only the decisions matter. The judge checks the invariants too."""

import pytest
from simulation.cloud import ModelAws
from simulation.group import LAUNCH, TERMINATION
from simulation.life import Life, fault
from simulation.setup import Step

from agent.errors import Throttled

PREPARE, SERVE, DRAIN = Step("prepare", 1), Step("serve", 1), Step("drain", 9)
HOOKS, RELEASED = [LAUNCH, TERMINATION], f"CONTINUE to {TERMINATION}"
HEALTH = {"every": 6, "failures": 3}
pytestmark = pytest.mark.parametrize("seed", range(3))


def last_run(world, phase):
    return world.judge.runs[phase].record


@pytest.mark.parametrize("pool", ["Stopped", "Running", "Hibernated"])
def test_on_service_and_the_stack_wait_until_the_instance_leaves_the_pool(seed, pool):
    life = Life(seed, steps=[PREPARE], on_service=[SERVE], hooks=HOOKS, pool=pool, starts_in_pool=True)
    assert (life.ran, life.heard) == (["prepare", "serve"], ["hook success", "hook success", "stack success"])


def test_each_time_in_service_ends_with_a_drain(seed):
    life = Life(seed, on_service=[SERVE], on_terminate=[DRAIN], hooks=HOOKS, pool="Running", acts=["pool", "scale in"])
    assert life.ran == ["serve", "drain", "serve", "drain"]
    assert (life.heard.count("hook success"), life.sent) == (2, [RELEASED, RELEASED])
    assert last_run(life.world, "on_terminate").termination["cause"] == "scale_in"


def test_a_throttled_question_about_the_pool_still_leaves_a_watcher(seed, monkeypatch):
    def throttle(*_, **__):
        raise Throttled("aws_error", "DescribeWarmPool: Throttling")

    monkeypatch.setattr(ModelAws, "_describe_warm_pool", throttle)
    life = Life(seed, pool="Running", acts=["pool"])
    assert life.heard.count("hook success") == 2


def test_the_hook_is_completed_after_a_drain_that_fails(seed):
    life = Life(seed, on_terminate=[Step("drain", 1, fails=True)], hooks=HOOKS, acts=["scale in"])
    assert (last_run(life.world, "on_terminate").state, life.sent) == ("failed", [RELEASED])


def test_a_drain_runs_once_and_answers_its_hook_across_a_restart_of_the_watcher(seed):
    kill = fault("kill the watcher", 3, phase="on_terminate")
    life = Life(seed, kill, on_terminate=[DRAIN], hooks=HOOKS, acts=["scale in"])
    assert life.world.faults.struck("kill the watcher")
    assert (life.ran, life.sent) == (["drain"], [RELEASED])


def test_a_health_report_that_a_reboot_overtook_removes_nothing_and_the_check_goes_on(seed):
    faults = fault("outage", 20, 30), fault("power cut", 4, phase="health")
    life = Life(seed, *faults, health=HEALTH)
    report = last_run(life.world, "health").signal("health")
    assert (life.world.host.boots, report.state, life.sent) == (2, "not_needed", [])

    assert Life(seed, *faults, health=HEALTH, acts=["sicken"]).sent == ["Unhealthy"]


def test_an_on_boot_that_keeps_rebooting_is_stopped(seed):
    cuts = [fault("power cut", 30 * number, phase="on_boot") for number in range(1, 6)]
    life = Life(seed, *cuts, on_boot=[Step("warm up", 60)], acts=["reboot"])
    assert life.ran.count("warm up") == 5
    assert last_run(life.world, "on_boot").reason.code == "too_many_boots"
