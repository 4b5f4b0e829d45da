"""When a drain begins, and what its hook hears, on the model's clock. The judge checks the invariants too."""

import pytest
from simulation.balancer import HEALTHY, Balancing
from simulation.cloud import ModelAws
from simulation.group import LAUNCH, TERMINATION
from simulation.life import Life, fault
from simulation.setup import Step

from agent.errors import Denied, Transient

DRAIN = Step("drain", 9)
HOOKS = [LAUNCH, TERMINATION]
SLOW_BALANCER = Balancing(delay=300)

pytestmark = pytest.mark.parametrize("seed", range(2))


def drained_life(seed, *faults, **given):
    settings = {"on_terminate": [DRAIN], "hooks": HOOKS, "balancing": SLOW_BALANCER, "acts": ["scale in"], **given}
    return Life(seed, *faults, has_stack=False, **settings)


def seconds_until_drain(life):
    """Count from the life's last act."""
    acted_at = max(at for at, event in life.world.timeline if event[0] == "ACT")
    began_at = min(at for at, event in life.world.timeline if event == ("step", "drain"))
    return began_at - acted_at


def warnings_of_drain(life):
    return " ".join(life.world.judge.runs["on_terminate"].record.warnings)


def fail_calls(monkeypatch, error, fails):
    """`fails` is given the world and the operation."""
    real_call = ModelAws.call

    def call(self, service, operation, *arguments, **request):
        if fails(self._world, operation):
            now = self._world.kernel.now
            self._world.faults.spans.append(("outage", now, now))  # The judge has to know of it.
            raise error
        return real_call(self, service, operation, *arguments, **request)

    monkeypatch.setattr(ModelAws, "call", call)


@pytest.mark.parametrize("timeout", [30, 300, 3600])
def test_a_drain_begins_when_its_hook_opens_and_its_deadline_counts_from_then(seed, timeout):
    life = drained_life(seed, hook_timeout=timeout, deadline=200)

    assert 300 < seconds_until_drain(life) < 340
    assert life.world.judge.runs["on_terminate"].verdict == "succeeded"
    assert not life.has_timed_out


def test_a_drain_into_a_warm_pool_waits_too(seed):
    life = drained_life(seed, pool="Running", acts=["pool"])

    assert seconds_until_drain(life) > 300


def test_without_a_hook_a_drain_begins_at_once(seed):
    life = drained_life(seed, hooks=[LAUNCH])

    assert seconds_until_drain(life) < 12


@pytest.mark.parametrize("kind", ["kill all", "power cut", "IMDS is down"])
def test_the_wait_outlasts_a_fault(seed, kind):
    life = drained_life(seed, fault(kind, 100, seconds=300 if kind == "IMDS is down" else 0))

    assert life.world.faults.struck(kind)
    assert life.ran == ["drain"]
    assert 300 < seconds_until_drain(life) < 345


@pytest.mark.parametrize("timeout", [30, 300])
def test_if_aws_cannot_be_asked_the_drain_begins_before_the_hook_could_time_out(seed, timeout, monkeypatch):
    def is_down(world, _operation):
        return world.group.is_leaving and "on_terminate" not in world.judge.runs

    fail_calls(monkeypatch, Transient("aws_error", "timed out"), is_down)

    life = drained_life(seed, hook_timeout=timeout)

    assert timeout / 3 < seconds_until_drain(life) < timeout / 3 + 25
    assert "could not be asked" in warnings_of_drain(life)


def test_a_role_that_may_describe_only_the_hooks_still_waits(seed, monkeypatch):
    def is_denied(_world, operation):
        return operation.startswith("describe_auto_scaling")

    fail_calls(monkeypatch, Denied("aws_error", "AccessDenied"), is_denied)

    assert 300 < seconds_until_drain(drained_life(seed)) < 340


def test_a_drain_begins_once_the_delay_has_surely_passed_though_the_hook_has_not_opened(seed, monkeypatch):
    monkeypatch.setattr("simulation.balancer.Balancer.seconds_to_let_go", lambda _: 300)

    life = drained_life(seed, balancing=Balancing(delay=20))

    assert 80 < seconds_until_drain(life) < 100
    assert "the deregistration delay had passed" in warnings_of_drain(life)


@pytest.mark.parametrize(
    ("act", "others", "leaves"),
    [("spot", (HEALTHY,), True), ("spot", (), False), ("spot stop", (HEALTHY,), False)],
)
def test_only_a_spot_instance_that_is_to_end_and_is_not_the_last_leaves_its_balancer(seed, act, others, leaves):
    life = drained_life(seed, balancing=Balancing(first_check=0, delay=100, others=others), acts=[act])

    assert (life.world.group.balancer.left_at is not None) is leaves
    assert life.ran == ["drain"]


@pytest.mark.parametrize(
    ("fails", "retains", "result"),
    [(True, True, "ABANDON"), (True, False, "CONTINUE"), (False, True, "CONTINUE")],
)
def test_only_a_failed_drain_in_a_group_that_retains_is_abandoned(seed, fails, retains, result):
    life = drained_life(seed, on_terminate=[DRAIN._replace(fails=fails)], retains=retains, balancing=None)

    assert life.sent == [f"{result} to {TERMINATION}"]


def test_a_failed_drain_is_abandoned_if_the_policy_cannot_be_read(seed, monkeypatch):
    def is_denied(_world, operation):
        return operation == "describe_auto_scaling_groups"

    fail_calls(monkeypatch, Denied("aws_error", "AccessDenied"), is_denied)

    life = drained_life(seed, on_terminate=[DRAIN._replace(fails=True)], retains=True, balancing=None)

    assert life.sent == [f"ABANDON to {TERMINATION}"]


def test_an_instance_whose_launch_was_abandoned_is_not_retained(seed):
    steps = [Step("install", 1, fails=True)]

    life = drained_life(seed, steps=steps, on_terminate=[DRAIN._replace(fails=True)], retains=True, acts=[])

    assert life.ran == ["install", "drain"]
    assert life.sent == [f"ABANDON to {LAUNCH}", f"CONTINUE to {TERMINATION}"]


def test_an_instance_that_outlives_its_spot_notice_serves_again(seed):
    life = drained_life(seed, on_service=[Step("serve", 1)], balancing=None, acts=["spot lapses"])

    assert life.ran == ["serve", "drain", "serve"]


def test_an_instance_that_left_its_balancer_and_outlives_its_spot_notice_is_replaced(seed):
    life = drained_life(seed, on_service=[Step("serve", 1)], balancing=Balancing(first_check=0), acts=["spot lapses"])

    assert life.ran.count("serve") == 1
    assert "Unhealthy" in life.sent
