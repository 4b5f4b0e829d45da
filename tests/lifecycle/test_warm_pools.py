"""An instance's way into a warm pool, and out of it."""

import pytest
from harness import until
from lifecycle.phases import (
    ABANDONED,
    DRAINED,
    EVERY_PHASE,
    HOOKS,
    LAUNCH_HOOK,
    LAUNCHED,
    wait_for_results,
    wait_until_settled,
)


def launch_into_pool(host, aws, pool):
    aws.add_stack()
    aws.add_group(hooks=HOOKS, warm_pool=pool)
    host.succeed(EVERY_PHASE)


def start_from_stopped_pool(host, aws):
    """The instance is left waiting in the first step of its `on_boot`."""
    launch_into_pool(host, aws, "Stopped")
    host.cut_power()
    aws.group.heartbeats.clear()
    aws.group.leave_warm_pool()
    host.spawn("resume")


@pytest.mark.parametrize("pool", ["Stopped", "Hibernated"])
def test_a_launch_into_a_pool_answers_its_hook_but_neither_serves_nor_tells_the_stack(host, aws, pool):
    launch_into_pool(host, aws, pool)

    assert host.lines("ran") == ["steps"]
    assert aws.group.results == [LAUNCHED]
    assert aws.stack.signals == []


def test_while_on_boot_runs_the_hook_is_kept_open_and_the_gate_shut(host, aws):
    start_from_stopped_pool(host, aws)

    until(lambda: aws.group.heartbeats)
    assert host.agent("status", "--wait", "--timeout", "0.1").code == 3


def test_out_of_a_stopped_pool_on_boot_comes_before_on_service(host, aws):
    start_from_stopped_pool(host, aws)
    until(lambda: aws.group.heartbeats)

    (host.work / "go").touch()

    assert host.agent("status", "--wait").code == 0
    until(lambda: aws.stack.signals == ["SUCCESS"])
    assert host.lines("ran") == ["steps", "on_boot", "on_service"]
    assert aws.group.results == [LAUNCHED, LAUNCHED]


def test_an_instance_serves_out_of_a_hibernated_pool_though_its_credentials_have_expired(host, aws):
    launch_into_pool(host, aws, "Hibernated")
    aws.instance.expire_tokens()
    aws.instance.expire_credentials()

    aws.group.leave_warm_pool()

    # There is no nudge here, so this shows that the watcher polls by itself.
    until(lambda: aws.stack.signals == ["SUCCESS"])
    assert host.lines("ran") == ["steps", "on_service"]
    assert aws.group.results == [LAUNCHED, LAUNCHED]


def test_an_instance_drains_on_its_way_back_into_the_pool_and_serves_again(host, aws):
    launch_into_pool(host, aws, "Hibernated")
    aws.group.leave_warm_pool()
    host.nudge_watcher()
    until(lambda: aws.stack.signals == ["SUCCESS"])

    aws.group.scale_in(to_warm_pool=True)
    assert wait_for_results(host, aws, 3) == [LAUNCHED, LAUNCHED, DRAINED]

    aws.group.leave_warm_pool()
    assert wait_for_results(host, aws, 4) == [LAUNCHED, LAUNCHED, DRAINED, LAUNCHED]
    assert host.lines("ran") == ["steps", "on_service", "drain warm_pool", "on_service"]


def test_a_failure_on_leaving_the_pool_is_abandoned_and_not_drained_twice(host, aws):
    launch_into_pool(host, aws, "Running")
    (host.work / "break").touch()

    aws.group.leave_warm_pool()

    assert wait_for_results(host, aws, 3) == [LAUNCHED, ABANDONED, DRAINED]
    assert aws.stack.signals == ["FAILURE"]
    assert host.published()["state"] == "succeeded"
    assert host.agent("status", "--wait").code == 1


def test_on_the_way_out_of_a_stopped_pool_there_is_no_marker_until_there_is_a_verdict(host, aws):
    start_from_stopped_pool(host, aws)
    until(lambda: aws.group.heartbeats)

    assert host.marker() is None

    (host.work / "go").touch()
    assert host.agent("status", "--wait").code == 0
    until(lambda: host.marker() == "0\n")


@pytest.fixture(scope="module")
def failed_on_boot(shared_host, shared_aws):
    """The instance has left a stopped pool, and its `on_boot` has failed."""
    shared_aws.add_stack()
    shared_aws.add_group(hooks=[LAUNCH_HOOK], warm_pool="Stopped")
    shared_aws.s3.create("logs")
    shared_host.succeed(
        """
        evidence: s3://logs/boot/
        on_boot: [{name: warm up, run: echo no certificate; exit 7}]
        on_service: [{run: touch $WORK/serving}]
        """
    )
    shared_host.cut_power()
    shared_aws.group.leave_warm_pool()
    shared_host.spawn("resume")
    return wait_until_settled(shared_host, "on_service")


def test_a_failure_of_on_boot_keeps_the_instance_out_of_service(failed_on_boot, shared_host, shared_aws):
    assert shared_aws.group.results == [LAUNCHED, ABANDONED]
    assert shared_aws.stack.signals == ["FAILURE"]
    assert failed_on_boot["reason"]["message"] == 'on_boot failed at step "warm up": exit 7'
    assert not (shared_host.work / "serving").exists()


def test_a_failure_of_on_boot_leaves_its_evidence(failed_on_boot, shared_aws):
    log = shared_aws.s3.get("logs", f"boot/{shared_aws.instance.id}/on_boot/steps.log")

    assert b"no certificate" in log
