"""From systemd 257, a program such as apt can block a reboot or a power-off, even root's."""

import pytest

from .harness.debian import DEBIAN_13
from .harness.steps import release
from .harness.verdicts import assert_success

BLOCK = """
systemd-run systemd-inhibit --what=shutdown sh -c 'touch /run/held; until [ -e /root/released ]; do sleep 0.1; done'
until [ -e /run/held ]; do sleep 0.1; done
"""


@pytest.fixture
def debian():
    return DEBIAN_13


def wait_for_refusal(machine, action):
    log = "/var/log/bootstrap-agent/agent.jsonl"
    machine.wait_until(lambda: machine.run(f"grep '{action} failed' {log}", check=False).stdout, "a refusal")


def test_a_reboot_waits_for_a_block_inhibitor(machine, aws):
    machine.write("/root/block", BLOCK)
    machine.configure("steps: [{run: sh /root/block}, {reboot: true}]")
    machine.boot()
    wait_for_refusal(machine, "reboot")

    release(machine)

    assert_success(machine, aws)
    assert machine.boots == 2


def test_a_power_off_waits_for_a_block_inhibitor(machine, aws):
    machine.write("/root/block", BLOCK)
    machine.configure("{on_failure: poweroff, steps: [{run: sh /root/block}, {run: exit 1}]}")
    machine.boot()
    wait_for_refusal(machine, "poweroff")

    release(machine)

    machine.wait_until_off()
    assert aws.stack.signals == ["FAILURE"]
