"""cloud-init runs userdata once, so after a reboot the agent has to go on by itself."""

import pytest

from agent.tools.simulator import Fault

from .harness.debian import DEBIAN_12, DEBIAN_13
from .harness.sample import sampled
from .harness.steps import HOLD, release, wait_until_held
from .harness.verdicts import assert_failure, assert_success, verdicts_tried


def interrupted(retries):
    return f"""
steps:
  - run: echo before >> /root/ran
  - run: {HOLD}
    retries: {retries}
  - run: echo after >> /root/ran
"""


@pytest.mark.parametrize(
    ("debian", "flavour"),
    sampled([(DEBIAN_12, "pip_alone"), (DEBIAN_13, "installed")], [(DEBIAN_12, "installed")]),
    ids=str,
)
def test_a_reboot_step_goes_on_in_the_next_boot(machine, aws):
    machine.configure("""
steps:
  - run: cat /proc/sys/kernel/random/boot_id >> /root/before
  - reboot: true
  - run: cat /proc/sys/kernel/random/boot_id >> /root/after
""")
    machine.boot()

    assert_success(machine, aws)
    [before] = machine.read("/root/before").split()
    [after] = machine.read("/root/after").split()
    assert before != after
    assert machine.boots == 2


@pytest.mark.parametrize("debian", sampled([DEBIAN_12], [DEBIAN_13]), ids=str)
def test_a_clean_shutdown_leaves_the_verdict_to_the_next_boot(machine, aws):
    machine.configure(interrupted(retries=1))
    machine.boot()
    wait_until_held(machine)

    machine.shut_down()
    assert verdicts_tried(aws) == set()
    machine.boot()
    wait_until_held(machine)
    release(machine)

    assert_success(machine, aws)
    assert machine.read("/root/ran") == "before\nafter\n"


def test_a_command_cut_off_by_a_reboot_fails_without_retries(machine, aws):
    machine.configure(interrupted(retries=0))
    machine.boot()
    wait_until_held(machine)

    machine.reboot()

    assert_failure(machine, aws)
    assert machine.read("/root/ran") == "before\n"


def test_a_resumed_run_is_guarded_too(machine, aws):
    machine.configure(f"steps: [{{reboot: true}}, {{run: 'echo $PPID > /run/runner; {HOLD}'}}]")
    machine.boot()
    wait_until_held(machine)

    machine.run("kill -KILL $(cat /run/runner)")

    assert_failure(machine, aws)


def test_a_verdict_that_was_owed_is_sent_by_the_next_boot(machine, aws):
    outages = [
        aws.inject(Fault("error", "cloudformation", "SignalResource")),
        aws.inject(Fault("error", "autoscaling", "CompleteLifecycleAction")),
    ]
    machine.configure("steps: [{run: echo once >> /root/ran}]")
    machine.boot()
    machine.wait_until(lambda: any(outage.hits for outage in outages), "a first try")

    machine.kill()
    aws.clear_faults()
    machine.boot()

    assert_success(machine, aws)
    assert machine.read("/root/ran") == "once\n"
