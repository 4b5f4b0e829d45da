"""How each listener is found, and what is made of each of its replies."""

import datetime
import os
import pty

import pytest
from harness import until
from simulation.life import Life
from simulation.setup import Step

from agent.aws.connection import Aws
from agent.deadline import Deadline
from agent.signals import discovery
from agent.tools.simulator import FAULTS, Fault, Hook

GOOD, BAD = "steps: []", "steps: [{wait: WORK/never, timeout: 0.01}]"
CONTINUE, ABANDON = [("bootstrap-launch", "CONTINUE")], [("bootstrap-launch", "ABANDON")]
HOOK_NAMES = ["My-BootStrap", "web-Launch-X1", "CodeDeploy-managed-bootstrap"]


@pytest.mark.parametrize("flags", [[], ["--stack", "web", "--resource", "Group"]])
def test_the_stack_is_told_with_no_iam_role(host, aws, flags):
    aws.add_stack()
    aws.instance.role, aws.instance.tags_in_imds = None, not flags
    host.succeed(GOOD, *flags)
    assert aws.stack.signals == ["SUCCESS"]


@pytest.mark.parametrize(
    ("region", "variable", "expected"),
    [
        ("eu-west-1", "", "cloudformation.eu-west-1.amazonaws.com"),
        ("cn-north-1", "", "cloudformation.cn-north-1.amazonaws.com.cn"),
        ("us-east-1", "AWS_USE_FIPS_ENDPOINT", "cloudformation-fips.us-east-1.amazonaws.com"),
        ("us-gov-west-1", "AWS_USE_FIPS_ENDPOINT", "cloudformation.us-gov-west-1.amazonaws.com"),
        ("us-east-1", "AWS_USE_DUALSTACK_ENDPOINT", "cloudformation.us-east-1.api.aws"),
    ],
)
def test_the_address_that_a_signal_would_go_to(monkeypatch, region, variable, expected):
    """As a value only: nothing is sent."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv(variable or "UNUSED", "true")
    assert Aws(None).endpoint("cloudformation", Deadline(), region) == f"https://{expected}"


def test_tags_come_from_the_api_and_the_role_signs_where_the_identity_is_refused(host, fleet):
    fleet.instance.tags_in_imds = fleet.stack.identity_auth = False
    host.succeed(GOOD)
    assert (fleet.stack.signals, fleet.group.results) == (["SUCCESS"], CONTINUE)


def test_a_listener_that_cannot_be_looked_for_is_unknown_until_a_second_run_names_it(host, aws):
    aws.add_stack()
    aws.instance.role, aws.instance.tags_in_imds = None, False
    result = host.run(GOOD)
    assert (result.code, host.published_signals()["cloudformation"]) == (0, "unknown")
    for text in (result.stdout, host.agent("status").stdout):
        assert all(fix in text for fix in ("ec2:DescribeTags", "InstanceMetadataTags", "--stack and --resource"))
    host.succeed(GOOD, "--stack", "web", "--resource", "Group")
    assert aws.stack.signals == ["SUCCESS"]


def test_a_stack_that_is_not_waiting_and_an_expired_handle_are_not_needed(host, aws):
    aws.add_stack(waiting=False)
    aws.add_group(hooks=[Hook("bootstrap-launch")])
    host.succeed(GOOD, "--wait-handle", aws.wait_handle(expired=True))
    assert host.published_signals() == {
        "codedeploy": "delivered",
        "lifecycle": "delivered",
        "cloudformation": "not_needed",
        "wait_handle": "not_needed",
    }
    until(lambda: not host.processes())


def test_heartbeats_and_signals_get_through_throttling_and_lost_replies(host, aws):
    aws.add_stack()
    aws.add_group(hooks=[Hook("bootstrap-launch", heartbeat_timeout=15)])
    aws.inject(Fault("throttle", "autoscaling", "RecordLifecycleActionHeartbeat", times=2))
    for service, action in (("cloudformation", "SignalResource"), ("autoscaling", "CompleteLifecycleAction")):
        aws.inject(Fault("throttle", service, action, times=1))
        aws.inject(Fault("lose_reply", service, action, times=1))
    runner = host.start("steps: [{wait: WORK/go}]")
    until(lambda: len(aws.group.heartbeats) >= 2)
    (host.work / "go").touch()
    assert (runner.wait(), set(host.published_signals().values())) == (0, {"delivered"})
    assert (aws.stack.signals, aws.group.results) == (["SUCCESS"], CONTINUE)


@pytest.mark.parametrize(("patterns", "ours"), [((), ["My-BootStrap"]), (("*-Launch-*", "Code*"), ["web-Launch-X1"])])
def test_which_hooks_are_ours(patterns, ours):
    assert [name for name in HOOK_NAMES if discovery.claims(discovery.Hook(name, launch=True), patterns)] == ours


def test_only_our_own_hooks_are_answered(host, aws):
    aws.add_group(hooks=[Hook(name, default_result="CONTINUE") for name in HOOK_NAMES])
    result = host.run("signals: {lifecycle: {hook: ['*-Launch-*', 'Code*']}}\n" + GOOD)
    assert aws.group.results == [("web-Launch-X1", "CONTINUE")]
    assert "hook web-Launch-X1 has DefaultResult CONTINUE" in result.stdout
    assert "hook My-BootStrap is left to its owner" in result.stdout
    assert "CodeDeploy-managed" not in result.stdout


def test_a_denied_listener_blocks_no_other_and_the_exit_code_says_so(host, fleet):
    FAULTS["lifecycle-denied"].apply(fleet)
    assert host.run(GOOD).code == 5
    assert (fleet.stack.signals, host.published_signals()["lifecycle"]) == (["SUCCESS"], "pending")
    fleet.clear_faults()
    until(lambda: fleet.group.results == CONTINUE)


def test_listeners_can_be_turned_off(host, fleet):
    host.succeed(f"signals: {{cloudformation: false, lifecycle: false}}\n{GOOD}")
    assert (fleet.stack.signals, fleet.group.results, fleet.group.heartbeats) == ([], [], [])


@pytest.mark.parametrize(("policy", "sent"), [("unhealthy", ["Unhealthy"]), ("keep", []), ("", ["Unhealthy"])])
def test_what_each_on_failure_does_in_a_group_with_no_hook(policy, sent):
    assert Life(0, steps=[Step("break", 15, fails=True)], hooks=[], on_failure=policy).sent == sent


KEEP_BY_TAG = """on_failure: "{{ tag('OnFailure') }}"\n"""


@pytest.mark.parametrize(
    ("config", "health"),
    [
        (BAD, ["Unhealthy"]),
        ("steps: [", ["Unhealthy"]),
        (f"include: absent.yaml\n{BAD}", ["Unhealthy"]),
        (f"signals: {{codedeploy: true}}\n{BAD}", ["Unhealthy"]),
        (f"signals: {{codedeploy: true}}\non_failure: keep\n{BAD}", []),
        (KEEP_BY_TAG + "include: absent.yaml\nsteps: [{rn: x}]", []),
        (KEEP_BY_TAG + """env: {A: "{{ ssm('/absent') }}"}\nsteps: []""", []),
    ],
)
def test_a_failed_launch_is_marked_unhealthy_unless_keep_was_asked_for(host, aws, config, health):
    aws.add_group(hooks=[], state="InService")
    aws.instance.tags["OnFailure"] = "keep"
    aws.inject(Fault("error", "autoscaling", "SetInstanceHealth", times=1))  # it must be tried again
    host.fail(config)
    assert aws.group.health == health


def test_a_launch_whose_config_is_missing_is_marked_unhealthy(host, aws):
    aws.add_group(hooks=[], state="InService")
    aws.s3.put("boot", "other.yaml", b"steps: []")

    result = host.agent("run", "s3://boot/web.yaml")

    assert (result.code, aws.group.health) == (1, ["Unhealthy"])


def test_codedeploy_with_no_hook_of_its_own_does_not_withhold_abandon(host, fleet):
    host.fail(f"signals: {{codedeploy: true}}\n{BAD}")
    assert fleet.group.results == ABANDON


def test_a_failed_launch_is_left_to_codedeploys_hook_until_it_enters_service(host, aws):
    aws.add_group(hooks=[Hook("bootstrap-launch"), Hook("CodeDeploy-managed-web")])

    host.fail(f"signals: {{codedeploy: true}}\n{BAD}")

    assert (aws.group.results, aws.group.health) == ([], [])
    aws.group.state = "InService"  # the deployment had no gate
    until(lambda: aws.group.health == ["Unhealthy"])


def test_hooks_that_cannot_be_listed_may_include_codedeploys(host, aws):
    aws.add_group(hooks=[Hook("bootstrap-launch"), Hook("CodeDeploy-managed-web")])
    aws.inject(Fault("deny", "autoscaling", "DescribeLifecycleHooks"))

    host.start(f"signals: {{codedeploy: true, lifecycle: {{hook: bootstrap-launch}}}}\n{BAD}")

    until(lambda: any(one["target"] == "health" and one["detail"] for one in host.published()["signals"]))
    assert (aws.group.results, aws.group.health) == ([], [])


def test_keep_withholds_every_removal(host, fleet):
    host.fail(f"on_failure: keep\n{BAD}")
    assert (fleet.stack.signals, fleet.group.results, fleet.group.health) == (["FAILURE"], [], [])


def test_poweroff_is_only_logged_under_a_moved_root(host, fleet):
    assert "would power off" in host.run(f"on_failure: poweroff\n{BAD}").stderr
    assert fleet.group.results == ABANDON


@pytest.mark.parametrize("sign", ["terminal", "old instance", "cloud-init finished"])
def test_a_run_by_hand_on_a_live_host_removes_nothing(host, aws, sign):
    aws.add_group(hooks=[Hook("bootstrap-launch")], state="InService")
    terminal = pty.openpty()
    if sign == "old instance":
        aws.instance.pending_time -= datetime.timedelta(hours=2)
    elif sign == "cloud-init finished":
        (host.root / "run/cloud-init").mkdir(parents=True)
        (host.root / "run/cloud-init/result.json").touch()
    host.fail(BAD, **({"stdin": terminal[1]} if sign == "terminal" else {}))
    for fd in terminal:
        os.close(fd)
    assert (aws.group.health, aws.group.results, aws.group.state) == ([], [], "InService")
    assert "not a launch" in host.published()["signals"][-1]["detail"]
