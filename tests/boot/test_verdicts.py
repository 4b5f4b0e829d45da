"""An undisturbed boot, on an image with the units and on one with pip alone."""

import pytest

from .harness.debian import DEBIAN_12, DEBIAN_13
from .harness.sample import sampled
from .harness.verdicts import assert_failure, assert_success

pytestmark = pytest.mark.parametrize(
    ("debian", "flavour"),
    sampled([(DEBIAN_12, "pip_alone"), (DEBIAN_13, "installed")], [(DEBIAN_12, "installed")]),
    ids=str,
)


def test_a_good_boot_signals_success(machine, aws):
    machine.configure("steps: [{file: /etc/whoami, content: '{{ instance.id }}'}]")
    machine.boot()

    assert_success(machine, aws)
    machine.wait_for_cloud_init()
    assert machine.read("/etc/whoami") == aws.instance.id
    # Newer releases exit 2 for their own warnings, as about this guest's lack of `ip`.
    assert machine.run("cloud-init status", check=False).stdout.strip() == "status: done"
    assert machine.run("systemctl --failed --no-legend").stdout == ""


def test_a_failed_step_shows_in_cloud_init_and_on_the_console(machine, aws):
    machine.configure("steps: [{name: migrate, run: exit 3}]")
    # With its output thrown away, only the agent itself can have written to the console.
    machine.boot("#!/bin/sh\nexec bootstrap-agent run >/dev/null 2>&1\n")

    assert_failure(machine, aws)
    machine.wait_for_cloud_init()
    assert machine.run("cloud-init status", check=False).stdout.strip() == "status: error"
    machine.wait_until(lambda: '"migrate": exit 3' in machine.console(), "the summary on the console")
