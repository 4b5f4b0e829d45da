"""What steps start lives on, and `--detach` lets them start what cloud-final holds back."""

import pytest

from .harness.guest import DETACH, RUN_THE_AGENT
from .harness.sample import sampled
from .harness.verdicts import assert_success

DAEMON = """
  - run: |
      (while echo tick; do echo tick >> /run/ticks; sleep 0.05; done) &
      echo $! > /run/daemon
"""

AFTER_CLOUD_FINAL = """
[Unit]
After=cloud-final.service

[Service]
Type=exec
ExecStart=sleep infinity
"""


@pytest.mark.parametrize("owner", sampled(["cloud-final", "detached"], ["resumed"]))
def test_a_daemon_outlives_the_unit_that_ran_its_step(machine, aws, owner):
    machine.configure("steps:" + ("\n  - reboot: true" if owner == "resumed" else "") + DAEMON)
    machine.boot(DETACH if owner == "detached" else RUN_THE_AGENT)
    assert_success(machine, aws)
    machine.wait_for_cloud_init()

    for _ in range(3):  # It stops ticking once it cannot print.
        machine.run("rm -f /run/ticks")
        machine.wait_for_file("/run/ticks")

    process = f"/proc/{machine.read('/run/daemon').strip()}"
    assert int(machine.read(f"{process}/oom_score_adj")) >= int(machine.read("/proc/1/oom_score_adj"))
    assert "NOTIFY_SOCKET" not in machine.read(f"{process}/environ")


@pytest.mark.parametrize("flavour", sampled(["pip_alone"], ["installed"]))
def test_a_detached_run_can_start_a_service_ordered_after_cloud_final(machine, aws):
    machine.write("/etc/systemd/system/ecs.service", AFTER_CLOUD_FINAL)
    machine.configure("steps: [{run: systemctl start ecs}]")
    machine.boot(DETACH)

    assert_success(machine, aws)
    assert machine.unit("ecs") == "active"
    assert machine.unit("cloud-final") == "active"
