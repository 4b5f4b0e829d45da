"""Lives that once went wrong, or that take long waits. The judge checks the invariants; each test, its own result."""

import pytest

from .group import LAUNCH, OTHER, TERMINATION
from .life import Life, fault
from .setup import Step

HEALTH = {"every": 6, "failures": 3, "deadline": 200}
SUCCESS = ["hook success", "stack success"]
FAILURE = ["stack failure", "hook failure"]
SERVE = Step("serve", 1)
DRAIN = Step("drain", 1)
BREAK = Step("break", 1, fails=True)
# The seed chooses when hooks open, how late IMDS is, and the jitter.
pytestmark = pytest.mark.parametrize("seed", range(4))


def test_a_termination_in_mid_launch_with_no_watcher_serves_nothing(seed):
    life = Life(seed, fault("scale-in", 2), steps=[Step("slow", 9)], on_service=[SERVE], hooks=[OTHER, TERMINATION])
    assert life.ran == ["slow"]
    assert life.heard == ["stack failure"]


@pytest.mark.parametrize("tags_in_imds", [True, False])
def test_a_launch_for_the_pool_waits_to_know_it(seed, tags_in_imds):
    pool = {"pool": "Running", "starts_in_pool": True, "target_lag": 8, "tags_in_imds": tags_in_imds}
    life = Life(seed, fault("autoscaling throttles", 0, 3), on_service=[SERVE], **pool)
    assert life.heard == ["hook success", *SUCCESS]
    assert life.ran == ["serve"]


@pytest.mark.parametrize(
    "faults",
    [
        [fault("autoscaling throttles", 0, 1), fault("the hook is not found", 0, 28)],
        [fault("autoscaling loses replies", 0, 1), fault("the hook is not found", 0, 70)],
        [fault("autoscaling denies", 0, 80)],
        [fault("autoscaling hangs", 0, 40)],
    ],
)
def test_the_hook_is_answered_in_the_end(seed, faults):
    assert sorted(Life(seed, *faults).heard) == SUCCESS


def test_the_hook_that_follows_a_replaced_root_volume_is_answered(seed):
    assert sorted(Life(seed, replaces_root=True).heard) == SUCCESS


def test_late_tags_are_found_by_the_guard(seed):
    assert sorted(Life(seed, tag_lag=30).heard) == SUCCESS


def test_a_heartbeat_that_hangs_does_not_cost_the_hook(seed):
    life = Life(seed, fault("autoscaling hangs", 22, 10), steps=[Step("slow", 90)], hook_timeout=30)
    assert life.heard == SUCCESS
    assert not life.has_timed_out


@pytest.mark.parametrize("interruption", ["TERM the runner", "kill all", "power cut"])
def test_failure_comes_before_abandon_however_the_delivery_is_interrupted(seed, interruption):
    life = Life(seed, fault("cloudformation throttles", 0, 9), fault(interruption, 4), steps=[BREAK])
    assert life.heard == FAILURE


@pytest.mark.parametrize("pool", ["Stopped", "Hibernated", "Running"])
@pytest.mark.parametrize(
    "faults", [[], [fault("kill the watcher", 0, phase="on_terminate")], [fault("IMDS is down", 13, 70)]]
)
def test_the_launch_hook_is_answered_after_each_stay_in_the_pool_seen_or_not(seed, pool, faults):
    life = Life(seed, *faults, on_service=[SERVE], pool=pool, acts=["pool"])
    assert life.heard.count("hook success") == 2
    assert life.ran == ["serve", "serve"]


def test_so_it_is_while_the_stack_is_still_owed_a_signal(seed):
    life = Life(seed, fault("cloudformation denies", 0, 200), on_service=[SERVE], pool="Stopped", acts=["pool"])
    assert life.heard.count("hook success") == 2
    assert life.ran == ["serve", "serve"]


def test_a_plain_reboot_is_not_taken_for_a_stay_in_the_pool(seed):
    life = Life(
        seed, fault("reboot", 16), on_service=[SERVE], pool="Stopped", hooks=[LAUNCH, OTHER], other_hook_seconds=70
    )
    assert life.ran == ["serve"]


def test_a_termination_hook_that_is_not_found_at_first_is_tried_again(seed):
    late = fault("the hook is not found", 0, 20, "on_terminate")
    life = Life(seed, late, hooks=[LAUNCH, TERMINATION], acts=["scale in"])
    assert life.sent == [f"CONTINUE to {TERMINATION}"]


def test_a_spot_notice_whose_time_moves_drains_once(seed):
    assert Life(seed, on_terminate=[DRAIN], spot_time_moves=True, acts=["spot"]).ran == ["drain"]


def test_an_on_service_that_failed_and_is_kept_does_not_run_again(seed):
    life = Life(seed, on_service=[BREAK], on_failure="keep", pool="Running", starts_in_pool=True)
    assert life.ran == ["break"]
    assert life.heard == ["hook success", "stack failure"]


def test_an_outage_that_fails_both_the_check_and_the_api_removes_nothing(seed):
    life = Life(seed, fault("outage", 20, 60), health=HEALTH)
    assert "health" in life.world.judge.runs
    assert life.sent == []


def test_a_check_that_fails_again_after_a_withdrawn_report_is_reported(seed):
    assert Life(seed, fault("outage", 20, 60), health=HEALTH, acts=["sicken"]).sent == ["Unhealthy"]


def test_a_pass_resets_the_count_of_failures(seed):
    life = Life(seed, *(fault("outage", 20 * n, 8) for n in range(1, 6)), health=HEALTH)
    assert "health" not in life.world.judge.runs
