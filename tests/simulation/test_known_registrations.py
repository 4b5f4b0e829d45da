"""Lives behind a load balancer that take long waits. The judge checks the invariants; each test, its own result."""

import pytest

from agent.errors import Transient

from .balancer import UNHEALTHY, Balancer, Balancing
from .cloud import ModelAws
from .group import LAUNCH, OTHER
from .life import Life, fault
from .setup import Step
from .userdata import Call, Userdata

SUCCESS = ["hook success", "stack success"]
SLOW = Balancing(first_check=60)
NEVER_HEALTHY = Balancing(fails_for=float("inf"))
pytestmark = pytest.mark.parametrize("seed", range(3))


def register_of(life):
    return life.world.disk.record("register")


@pytest.mark.parametrize(
    "kind", ["kill the runner", "TERM the runner", "kill the guard", "kill all", "power cut", "reboot"]
)
def test_the_wait_outlasts(seed, kind):
    life = Life(seed, fault(kind, 10, phase="register"), balancing=SLOW)
    assert life.heard == SUCCESS


def test_the_wait_gets_what_the_launch_left_of_its_deadline(seed):
    life = Life(seed, steps=[Step("slow", 120)], balancing=NEVER_HEALTHY, deadline=200)
    assert life.heard == ["hook success", "stack failure"]
    assert 79 < register_of(life).seconds < 82
    assert life.sent == []


def test_a_reboot_does_not_begin_the_deadline_again(seed):
    life = Life(seed, fault("reboot", 100, phase="register"), balancing=NEVER_HEALTHY, deadline=200)
    assert register_of(life).boots == 2
    assert life.world.judge.runs["register"].decided_at < 250


def test_a_stack_still_hears_of_a_launch_that_has_uninstalled_the_agent(seed):
    life = Life(seed, fault("package away", 5, 3600), steps=[Step("slow", 10)], balancing=SLOW)
    assert life.heard == SUCCESS
    assert "uninstalled" in life.world.disk.record("launch").warnings[0]


def test_the_wait_begins_once_pip_has_put_the_agent_back(seed):
    life = Life(seed, fault("package away", 5, 40), steps=[Step("slow", 10)], balancing=NEVER_HEALTHY, deadline=200)
    assert life.heard == ["hook success", "stack failure"]


def test_the_wait_outlasts_a_hook_of_someone_else(seed):
    life = Life(seed, balancing=Balancing(), hooks=[LAUNCH, OTHER], other_hook_seconds=70)
    assert life.heard == SUCCESS


@pytest.mark.parametrize("kind", ["autoscaling hangs", "autoscaling throttles", "balancer hangs", "outage"])
def test_no_answer_is_not_taken_for_no_balancer(seed, kind):
    life = Life(seed, fault(kind, 0, 80), balancing=NEVER_HEALTHY, deadline=200)
    assert "stack failure" in life.heard


def test_a_balancer_that_never_answers_fails_the_stack(seed):
    life = Life(seed, fault("balancer hangs", 0, 300), balancing=Balancing(), deadline=200)
    assert life.heard == ["hook success", "stack failure"]
    assert register_of(life).reason.code == "balancer_unknown"


def test_a_passing_denial_does_not_undo_a_failed_check(seed):
    life = Life(seed, fault("balancer denies", 60, 40, "register"), balancing=NEVER_HEALTHY, deadline=200)
    assert life.heard == ["hook success", "stack failure"]


def test_a_scale_in_before_the_first_check_tells_the_stack_nothing(seed):
    life = Life(seed, fault("scale-in", 20, phase="register"), balancing=SLOW, dying_seconds=60)
    assert life.heard == ["hook success"]
    assert register_of(life).reason.code == "terminated"


def test_a_group_that_ends_an_unhealthy_instance_fails_the_stack_before_the_deadline(seed):
    life = Life(seed, fault("scale-in", 60, phase="register"), balancing=NEVER_HEALTHY, dying_seconds=60)
    assert life.heard == ["hook success", "stack failure"]


def test_among_unhealthy_targets_only_the_first_answer_is_awaited(seed):
    life = Life(seed, balancing=NEVER_HEALTHY._replace(others=(UNHEALTHY, UNHEALTHY), first_check=30))
    assert life.heard == SUCCESS
    assert 30 < register_of(life).seconds < 60


def test_the_polls_back_off(seed):
    life = Life(seed, balancing=NEVER_HEALTHY, deadline=300)
    polls = [at for at, service in life.world.calls if service == "balancer"]
    assert len(polls) < 40


def test_a_launch_that_awaits_cloud_init_waits_too(seed):
    life = Life(seed, balancing=NEVER_HEALTHY, deadline=200, userdata=Userdata(calls=(Call("", "line"),)))
    assert life.heard == ["hook success", "stack failure"]


def test_with_no_route_to_auto_scaling_success_comes_late_and_with_a_warning(seed, monkeypatch):
    real_call = ModelAws.call

    def call(self, service, *arguments, **request):
        if service == "autoscaling":
            raise Transient("unreachable", "no route to host")
        return real_call(self, service, *arguments, **request)

    monkeypatch.setattr(ModelAws, "call", call)

    life = Life(seed, hooks=[])

    launch = life.world.disk.record("launch")
    assert life.heard == ["stack success"]
    assert launch.signal("cloudformation").at > 120
    assert "Auto Scaling cannot be reached" in launch.warnings[0]


def test_with_no_route_to_the_balancers_success_comes_late_and_with_a_warning(seed):
    life = Life(seed, balancing=Balancing(has_route=False))
    assert life.heard == SUCCESS
    assert 120 < register_of(life).seconds < 160
    assert "no route to Elastic Load Balancing" in register_of(life).warnings[0]


@pytest.mark.parametrize("kind", ["outage", "balancer hangs", "balancer throttles"])
def test_a_long_fault_is_not_taken_for_a_missing_route(seed, kind):
    life = Life(seed, fault(kind, 0, 200, "register"), balancing=NEVER_HEALTHY, deadline=300)
    assert life.heard == ["hook success", "stack failure"]
    assert register_of(life).reason.code == "target_unhealthy"


def test_a_group_that_registers_no_one_is_not_awaited(seed, monkeypatch):
    listing = {"LoadBalancerNames": ["web"], "SuspendedProcesses": [{"ProcessName": "AddToLoadBalancer"}]}
    monkeypatch.setattr(Balancer, "listing", lambda _: listing)

    life = Life(seed)

    assert "stack success" in life.heard
    assert "AddToLoadBalancer" in life.world.disk.record("launch").warnings[0]
