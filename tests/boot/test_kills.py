"""Whatever systemd kills, the verdict is sent."""

import pytest

from .harness.guest import GUARD
from .harness.steps import HOLD, release, wait_until_held
from .harness.verdicts import assert_failure, assert_success


@pytest.mark.parametrize(("flavour", "signal"), [("installed", "KILL"), ("installed", "TERM"), ("pip_alone", "KILL")])
def test_killing_cloud_final_signals_failure(machine, aws, signal):
    machine.configure(f"steps: [{{run: '{HOLD}'}}]")
    machine.boot()
    wait_until_held(machine)

    machine.run(f"systemctl kill --signal={signal} cloud-final")

    assert_failure(machine, aws)


def test_a_killed_guard_comes_back_and_still_guards(machine, aws):
    machine.configure(f"steps: [{{run: '{HOLD}'}}]")
    machine.boot()
    wait_until_held(machine)
    first = machine.unit(GUARD, "MainPID")

    machine.run(f"systemctl kill --signal=KILL {GUARD}")
    machine.wait_until(lambda: machine.unit(GUARD, "MainPID") not in (first, "0"), "a new guard")
    machine.run("systemctl kill --signal=KILL cloud-final")

    assert_failure(machine, aws)


def test_stopping_the_guard_does_not_fail_a_good_run(machine, aws):
    machine.configure(f"steps: [{{run: '{HOLD}'}}]")
    machine.boot()
    wait_until_held(machine)

    machine.run(f"systemctl stop {GUARD}")
    release(machine)

    assert_success(machine, aws)
