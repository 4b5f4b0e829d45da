"""Later phases on the model's clock, where only the decisions matter. The judge checks the invariants too."""

import pytest
from simulation.cloud import ModelAws
from simulation.group import LAUNCH, TERMINATION
from simulation.life import Life, fault
from simulation.setup import Step

from agent.errors import Throttled

PREPARE = Step("prepare", 1)
SERVE = Step("serve", 1)
DRAIN = Step("drain", 9)
HOOKS = [LAUNCH, TERMINATION]
RELEASED = f"CONTINUE to {TERMINATION}"
HEALTH = {"every": 6, "failures": 3, "deadline": 200}

pytestmark = pytest.mark.parametrize("seed", range(3))


def last_run(life, phase):
    return life.world.judge.runs[phase].record


def reboot_during_health_report():
    return [fault("outage", 20, 30), fault("power cut", 4, phase="health")]


@pytest.mark.parametrize("pool", ["Stopped", "Running", "Hibernated"])
def test_on_service_and_the_stack_wait_until_the_instance_leaves_the_pool(seed, pool):
    life = Life(seed, steps=[PREPARE], on_service=[SERVE], hooks=HOOKS, pool=pool, starts_in_pool=True)

    assert life.ran == ["prepare", "serve"]
    assert life.heard == ["hook success", "hook success", "stack success"]


def test_each_time_in_service_ends_with_a_drain(seed):
    life = Life(seed, on_service=[SERVE], on_terminate=[DRAIN], hooks=HOOKS, pool="Running", acts=["pool", "scale in"])

    assert life.ran == ["serve", "drain", "serve", "drain"]
    assert life.heard.count("hook success") == 2
    assert life.sent == [RELEASED, RELEASED]
    assert last_run(life, "on_terminate").termination["cause"] == "scale_in"


def test_a_throttled_question_about_the_pool_still_leaves_a_watcher(seed, monkeypatch):
    real_call = ModelAws.call

    def call(self, service, operation, *arguments, **request):
        reply = real_call(self, service, operation, *arguments, **request)
        if operation == "describe_auto_scaling_groups":
            raise Throttled("aws_error", "DescribeAutoScalingGroups: Throttling")
        return reply

    monkeypatch.setattr(ModelAws, "call", call)

    life = Life(seed, pool="Running", acts=["pool"], has_stack=False)

    assert life.heard.count("hook success") == 2


def test_the_hook_is_completed_after_a_drain_that_fails(seed):
    life = Life(seed, on_terminate=[Step("drain", 1, fails=True)], hooks=HOOKS, acts=["scale in"])

    assert last_run(life, "on_terminate").state == "failed"
    assert life.sent == [RELEASED]


def test_a_drain_runs_once_and_answers_its_hook_across_a_restart_of_the_watcher(seed):
    kill = fault("kill the watcher", 3, phase="on_terminate")

    life = Life(seed, kill, on_terminate=[DRAIN], hooks=HOOKS, acts=["scale in"])

    assert life.world.faults.struck("kill the watcher")
    assert life.ran == ["drain"]
    assert life.sent == [RELEASED]


def test_a_health_report_that_a_reboot_overtook_removes_nothing(seed):
    life = Life(seed, *reboot_during_health_report(), health=HEALTH)

    assert life.world.host.boots == 2
    assert last_run(life, "health").signal("health").state == "not_needed"
    assert life.sent == []


def test_the_check_goes_on_after_a_report_that_a_reboot_overtook(seed):
    life = Life(seed, *reboot_during_health_report(), health=HEALTH, acts=["sicken"])

    assert life.sent == ["Unhealthy"]


def test_an_on_boot_that_keeps_rebooting_is_stopped(seed):
    cuts = [fault("power cut", 30 * number, phase="on_boot") for number in range(1, 6)]

    life = Life(seed, *cuts, on_boot=[Step("warm up", 60)], acts=["reboot"])

    assert life.ran.count("warm up") == 5
    assert last_run(life, "on_boot").reason.code == "too_many_boots"


def test_a_visit_to_a_running_pool_while_imds_is_down_has_its_launch_hook_answered(seed):
    life = Life(seed, on_service=[SERVE], pool="Running", acts=["brief visit"])

    assert life.heard.count("hook success") == 2
    assert not life.has_timed_out


def test_a_spot_instance_that_was_stopped_serves_again_and_drains_again(seed):
    life = Life(seed, on_service=[SERVE], on_terminate=[DRAIN], hooks=HOOKS, acts=["spot stop", "scale in"])

    assert life.ran == ["serve", "drain", "serve", "drain"]


def test_a_failure_of_on_boot_in_service_does_not_count_against_a_later_return_from_the_pool(seed):
    on_boot = [Step("warm up", 1, fails=True)]

    life = Life(seed, on_boot=on_boot, hooks=HOOKS, pool="Running", acts=["reboot", "pool"])

    assert life.heard.count("hook success") == 2
