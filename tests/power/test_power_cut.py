"""QEMU is killed, so whatever the guest had not synced to its ext4 disk is lost."""

import hashlib

import pytest
from boot.harness.steps import HOLD, release, wait_until_held
from boot.harness.verdicts import assert_failure, assert_success, verdicts_tried

RELEASE = bytes(range(256)) * 4096

# Steps report on the console, which a power cut cannot undo. They have names, as the agent prints those.
CONFIG = """
steps:
  - file: /etc/app.env
    content: "INSTANCE={{{{ instance.id }}}}"
  - fetch: s3://releases/app.bin
    to: /opt/app.bin
  - name: build
    run: echo built > /opt/built; echo ran-first > /dev/console
  - run: {hold}
    retries: {retries}
  - name: finish
    run: echo ran-last > /dev/console
"""


def cut_power_in_mid_run(vm, aws, retries):
    aws.s3.put("releases", "app.bin", RELEASE)
    vm.configure(CONFIG.format(hold=HOLD, retries=retries))
    vm.boot()
    wait_until_held(vm)
    vm.run("echo lost > /root/unsynced")

    vm.cut_power()
    assert verdicts_tried(aws) == set()
    vm.power_on()

    assert vm.run("cat /root/unsynced", check=False).stdout == "", "the cut lost nothing, so it proves nothing"


def assert_finished_steps_are_intact(vm, aws):
    assert vm.console().count("ran-first") == 1
    assert vm.read("/etc/app.env") == f"INSTANCE={aws.instance.id}"
    assert vm.run("sha256sum /opt/app.bin").stdout.split()[0] == hashlib.sha256(RELEASE).hexdigest()
    assert vm.read("/opt/built") == "built\n"


def test_a_run_goes_on_after_a_power_cut(vm, aws):
    cut_power_in_mid_run(vm, aws, retries=1)
    release(vm)

    vm.wait_for_cloud_init()
    assert_success(vm, aws)
    assert_finished_steps_are_intact(vm, aws)
    assert vm.console().count("ran-last") == 1


@pytest.mark.parametrize("flavour", ["pip_alone"])
def test_a_command_cut_off_without_retries_signals_failure(vm, aws):
    cut_power_in_mid_run(vm, aws, retries=0)

    vm.wait_for_cloud_init()
    assert_failure(vm, aws)
    assert_finished_steps_are_intact(vm, aws)
    assert "ran-last" not in vm.console()


def test_a_verdict_survives_a_power_cut_as_it_is_first_sent(vm, aws):
    def cut_power(call, moment):
        if call.action in ("CompleteLifecycleAction", "SignalResource"):
            vm.cut_power()
            raise ConnectionError

    aws.on_call = cut_power
    vm.configure("steps: [{name: build, run: echo ran-once > /dev/console}]")
    vm.boot()
    vm.wait_until_off()
    aws.on_call = None
    assert aws.stack.signals == []
    assert aws.group.results == []

    vm.power_on()

    vm.wait_for_cloud_init()
    assert_success(vm, aws)
    assert vm.console().count("ran-once") == 1
