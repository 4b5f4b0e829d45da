"""What systemd and the journal see."""

import pytest

from .harness.guest import DETACH, GUARD, NO_AGENT
from .harness.sample import sampled
from .harness.steps import HOLD, release, wait_until_held
from .harness.verdicts import assert_failure, assert_success

RUNNER = "bootstrap-agent-run@launch.service"
LATE_DISK = f"[Unit]\nDefaultDependencies=no\n[Service]\nType=oneshot\nExecStart=sh -c '{HOLD}'\n"


def test_the_units_verify_and_do_not_hold_up_a_boot(machine):
    machine.boot(NO_AGENT)
    machine.wait_for_cloud_init()

    verified = machine.run("systemd-analyze verify /etc/systemd/system/bootstrap-agent*.service")

    assert verified.stdout + verified.stderr == ""
    assert machine.run("systemctl is-system-running --wait").stdout == "running\n"
    assert machine.unit("bootstrap-agent", "ExecMainStartTimestampMonotonic") != "0"


def test_the_boot_unit_waits_for_a_late_mount_over_its_state_but_not_for_one_that_fails(machine):
    machine.write("/etc/systemd/system/late.service", LATE_DISK)
    machine.write(
        "/etc/fstab",
        "tmpfs /var/lib/bootstrap-agent tmpfs nofail,x-systemd.requires=late.service 0 0\n"
        "none /var/log/bootstrap-agent no-such-type nofail 0 0\n",
    )
    machine.boot(NO_AGENT)

    machine.wait_until(lambda: machine.unit("network-online.target") == "active", "all else that it waits for")
    machine.run("systemctl start basic.target")
    assert machine.unit("bootstrap-agent") == "inactive"
    release(machine)

    machine.run("systemctl start multi-user.target")
    started = int(machine.unit("bootstrap-agent", "ExecMainStartTimestampMonotonic"))
    assert started > int(machine.unit("/var/lib/bootstrap-agent", "ActiveEnterTimestampMonotonic")) > 0
    assert machine.unit("/var/log/bootstrap-agent") == "failed"


@pytest.mark.parametrize("flavour", sampled(["installed"], ["pip_alone"]))
def test_the_units_report_ready_and_show_what_they_are_doing(machine, aws):
    machine.configure(f"steps: [{{name: migrate, run: '{HOLD}'}}]")
    machine.boot(DETACH)
    wait_until_held(machine)

    for unit in (RUNNER, GUARD):
        assert machine.unit(unit, "Type") == "notify"
        assert machine.unit(unit) == "active"
    machine.wait_until(lambda: "migrate" in machine.unit(RUNNER, "StatusText"), "the runner's status line")
    machine.wait_until(lambda: "waiting" in machine.unit(GUARD, "StatusText"), "the guard's status line")
    release(machine)
    assert_success(machine, aws)


def test_the_journal_holds_each_event_once_with_its_fields(machine, aws):
    machine.configure("steps: [{name: migrate, run: exit 3}]")
    machine.boot(DETACH)
    assert_failure(machine, aws)

    [failure] = machine.journal("BOOTSTRAP_EVENT=run_failed")

    assert failure["BOOTSTRAP_STEP"] == "migrate"
    assert failure["BOOTSTRAP_CODE"] == "step_failed"
    assert failure["PRIORITY"] == "3"
    messages = [entry["MESSAGE"] for entry in machine.journal("--identifier=bootstrap-agent")]
    assert sum("run started" in message for message in messages) == 1
