"""Whatever systemd kills, the verdict is sent."""

import pytest

from .harness.debian import DEBIAN_12, DEBIAN_13
from .harness.guest import GUARD
from .harness.sample import sampled
from .harness.steps import HOLD, release, wait_until_held
from .harness.verdicts import assert_failure, assert_success


@pytest.mark.parametrize(
    ("debian", "flavour", "unit", "signal"),
    sampled(
        [
            (DEBIAN_12, "installed", "cloud-final", "TERM"),
            (DEBIAN_12, "pip_alone", "cloud-final", "KILL"),
            (DEBIAN_13, "installed", "cloud-init-main", "KILL"),
        ],
        [(DEBIAN_12, "installed", "cloud-final", "KILL")],
    ),
    ids=str,
)
def test_killing_the_unit_that_runs_userdata_signals_failure(machine, aws, unit, signal):
    machine.configure(f"steps: [{{run: '{HOLD}'}}]")
    machine.boot()
    wait_until_held(machine)

    machine.run(f"systemctl kill --signal={signal} {unit}")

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
