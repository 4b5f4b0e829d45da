"""What becomes of an instance whose launch has failed."""

import datetime
import os
import pty

import pytest
from harness import until
from simulation.life import Life
from simulation.setup import Step

from agent.tools.simulator import Fault, Hook

BAD = "steps: [{wait: WORK/never, timeout: 0.01}]"
WITH_CODEDEPLOY = "signals: {codedeploy: true}\n"
KEEP_BY_TAG = """on_failure: "{{ tag('OnFailure') }}"\n"""
ABANDONED = [("bootstrap-launch", "ABANDON")]
OURS_AND_CODEDEPLOYS = [Hook("bootstrap-launch"), Hook("CodeDeploy-managed-web")]


@pytest.mark.parametrize(("policy", "sent"), [("unhealthy", ["Unhealthy"]), ("keep", []), ("", ["Unhealthy"])])
def test_what_each_on_failure_does_in_a_group_with_no_hook(policy, sent):
    life = Life(0, steps=[Step("break", 15, fails=True)], hooks=[], on_failure=policy)

    assert life.sent == sent


@pytest.mark.parametrize(
    ("config", "health"),
    [
        (BAD, ["Unhealthy"]),
        ("steps: [", ["Unhealthy"]),
        (f"include: absent.yaml\n{BAD}", ["Unhealthy"]),
        (WITH_CODEDEPLOY + BAD, ["Unhealthy"]),
        (WITH_CODEDEPLOY + f"on_failure: keep\n{BAD}", []),
        (KEEP_BY_TAG + "include: absent.yaml\nsteps: [{rn: x}]", []),
        (KEEP_BY_TAG + """env: {A: "{{ ssm('/absent') }}"}\nsteps: []""", []),
    ],
)
def test_a_failed_launch_is_marked_unhealthy_unless_keep_was_asked_for(host, aws, config, health):
    aws.add_group(hooks=[], state="InService")
    aws.instance.tags["OnFailure"] = "keep"
    aws.inject(Fault("error", "autoscaling", "SetInstanceHealth", times=1))  # The call must be tried again.

    host.fail(config)

    assert aws.group.health == health


def test_a_launch_whose_config_is_missing_is_marked_unhealthy(host, aws):
    aws.add_group(hooks=[], state="InService")
    aws.s3.put("boot", "other.yaml", b"steps: []")

    result = host.agent("run", "s3://boot/web.yaml")

    assert result.code == 1
    assert aws.group.health == ["Unhealthy"]


def test_codedeploy_with_no_hook_of_its_own_does_not_withhold_abandon(host, fleet):
    host.fail(WITH_CODEDEPLOY + BAD)

    assert fleet.group.results == ABANDONED


def test_a_failed_launch_is_left_to_codedeploys_hook_until_it_enters_service(host, aws):
    aws.add_group(hooks=OURS_AND_CODEDEPLOYS)

    host.fail(WITH_CODEDEPLOY + BAD)
    assert aws.group.results == []
    assert aws.group.health == []

    aws.group.state = "InService"  # The deployment had no gate.
    until(lambda: aws.group.health == ["Unhealthy"])


def test_hooks_that_cannot_be_listed_may_include_codedeploys(host, aws):
    aws.add_group(hooks=OURS_AND_CODEDEPLOYS)
    aws.inject(Fault("deny", "autoscaling", "DescribeLifecycleHooks"))

    def was_removal_tried():
        signals = host.published()["signals"]
        return any(signal["target"] == "health" and signal["detail"] for signal in signals)

    host.start(f"signals: {{codedeploy: true, lifecycle: {{hook: bootstrap-launch}}}}\n{BAD}")
    until(was_removal_tried)

    assert aws.group.results == []
    assert aws.group.health == []


def test_keep_withholds_every_removal(host, fleet):
    host.fail(f"on_failure: keep\n{BAD}")

    assert fleet.stack.signals == ["FAILURE"]
    assert fleet.group.results == []
    assert fleet.group.health == []


def test_poweroff_is_only_logged_under_a_moved_root(host, fleet):
    result = host.run(f"on_failure: poweroff\n{BAD}")

    assert "would power off" in result.stderr
    assert fleet.group.results == ABANDONED


@pytest.fixture
def live_group(aws):
    aws.add_group(hooks=[Hook("bootstrap-launch")], state="InService")
    return aws.group


@pytest.fixture
def terminal():
    controller, device = pty.openpty()
    yield device
    os.close(controller)
    os.close(device)


def assert_spared_as_no_launch(host, group):
    assert group.health == []
    assert group.results == []
    assert group.state == "InService"
    assert "not a launch" in host.published()["signals"][-1]["detail"]


def test_a_run_from_a_terminal_removes_nothing(host, live_group, terminal):
    host.fail(BAD, stdin=terminal)

    assert_spared_as_no_launch(host, live_group)


def test_a_run_on_an_old_instance_removes_nothing(host, aws, live_group):
    aws.instance.pending_time -= datetime.timedelta(hours=2)

    host.fail(BAD)

    assert_spared_as_no_launch(host, live_group)


def test_a_run_after_cloud_init_has_finished_removes_nothing(host, live_group):
    (host.root / "run/cloud-init").mkdir(parents=True)
    (host.root / "run/cloud-init/result.json").touch()

    host.fail(BAD)

    assert_spared_as_no_launch(host, live_group)
