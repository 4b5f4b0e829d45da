"""Userdata that powers the host off, and userdata that runs again on the way out of a warm pool."""

import json

import pytest
from harness.userdata import LINE, cloud_config, multipart, script

from agent.tools.simulator import Hook, SimulatedAws

from ..harness.debian import DEBIAN_12, DEBIAN_13
from ..harness.sample import sampled
from ..harness.verdicts import verdicts_tried
from .case import Case, boot

HOOKS = [Hook("bootstrap-launch", heartbeat_timeout=900)]
EVIDENCE = f"{LINE} --evidence s3://logs/"


@pytest.fixture
def aws(network):
    """Each test chooses its group."""
    with SimulatedAws() as simulated:
        simulated.add_stack()
        simulated.s3.create("logs")
        yield simulated


def stored_status(machine):
    return json.loads(machine.on_disk("/var/lib/bootstrap-agent/status.json").read_text())


def evidence(aws):
    return b"".join(aws.s3.get("logs", key) for key in aws.s3.keys("logs"))


@pytest.mark.parametrize("debian", sampled([DEBIAN_13], [DEBIAN_12]), ids=str)
def test_a_power_off_in_a_group_is_a_failure_that_is_told_before_the_power_goes(machine, aws, debian):
    aws.add_group(hooks=HOOKS)
    setup = "setup() { echo 'the runner could not register'; false; }"
    boot(machine, debian, Case(script(EVIDENCE, setup, "setup || { sleep 1; poweroff; }")))
    machine.wait_until_off()

    assert aws.stack.signals == ["FAILURE"]
    assert aws.group.results == [("bootstrap-launch", "ABANDON")]
    assert stored_status(machine)["reason"]["code"] == "powered_off"
    assert b"the runner could not register" in evidence(aws)


@pytest.mark.parametrize(
    ("debian", "userdata", "signal"),
    [
        (DEBIAN_13, script(LINE, "echo 'the job is done'", "shutdown -h now"), "SUCCESS"),
        (DEBIAN_12, script(LINE, "trap poweroff EXIT", "exit 7"), "FAILURE"),
        (DEBIAN_12, cloud_config(runcmd=[LINE], power_state={"mode": "poweroff"}), "SUCCESS"),
    ],
    ids=["done", "failed", "power_state"],
)
def test_a_batch_job_that_powers_off_is_judged_by_its_exit_codes(machine, aws, debian, userdata, signal):
    boot(machine, debian, Case(userdata))
    machine.wait_until_off()

    assert aws.stack.signals == [signal]
    assert verdicts_tried(aws) == {signal}


def test_a_stop_from_outside_does_not_pass_for_the_end_of_a_script_that_reboots(machine, aws):
    until_the_stop = 'until [ "$(systemctl is-system-running)" = stopping ]; do sleep 0.1; done'
    # The reboot is left out, as in this container it would take the place of the power-off.
    refused_reboot = '[ "$(systemctl is-system-running)" = stopping ] || reboot'
    boot(machine, DEBIAN_12, Case(script(LINE, "touch /run/held", until_the_stop, refused_reboot)))
    machine.wait_for_file("/run/held")
    machine.shut_down()

    assert aws.stack.signals == ["FAILURE"]
    assert "stopped before the reboot" in stored_status(machine)["reason"]["message"]


@pytest.mark.parametrize(
    ("debian", "code", "signal", "result"),
    [(DEBIAN_12, 1, "FAILURE", "ABANDON"), (DEBIAN_13, 0, "SUCCESS", "CONTINUE")],
    ids=str,
)
def test_userdata_that_runs_at_every_boot_is_awaited_on_the_way_out_of_a_pool(
    machine, aws, debian, code, signal, result
):
    aws.add_group(hooks=HOOKS, warm_pool="Stopped")
    every_boot = cloud_config(cloud_final_modules=[["scripts-user", "always"]])
    work = script(
        LINE,
        "[ -e /root/warmed ] || exec touch /root/warmed",
        "touch /run/held; until [ -e /root/released ]; do sleep 0.1; done",
        f"exit {code}",
    )
    case = Case(multipart(every_boot, work))
    boot(machine, debian, case)
    machine.wait_until(lambda: aws.group.results, "the way into the pool")
    machine.shut_down()
    aws.group.leave_warm_pool()

    machine.boot(case.userdata)
    machine.wait_for_file("/run/held")
    machine.wait_until(lambda: "on_service" in machine.status()["phases"], "on_service to begin")
    assert aws.group.results == [("bootstrap-launch", "CONTINUE")]
    machine.run("touch /root/released")

    machine.wait_until(lambda: aws.stack.signals and len(aws.group.results) == 2, "the verdict")
    assert aws.stack.signals == [signal]
    assert aws.group.results[1] == ("bootstrap-launch", result)


def test_a_pool_with_no_hook_may_stop_the_instance_while_its_userdata_runs(machine, aws, debian):
    aws.add_group(hooks=[], warm_pool="Stopped")
    until_the_stop = 'until [ "$(systemctl is-system-running)" = stopping ]; do sleep 0.1; done'
    case = Case(script(LINE, "touch /run/held", until_the_stop))
    boot(machine, debian, case)
    machine.wait_for_file("/run/held")
    machine.shut_down()
    assert verdicts_tried(aws) == set()

    aws.group.leave_warm_pool()
    machine.boot(case.userdata)

    assert machine.wait_until(lambda: aws.stack.signals, "the verdict") == ["SUCCESS"]
