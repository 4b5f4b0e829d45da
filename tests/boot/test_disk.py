"""A step breaks what the agent itself stands on."""

import pytest
from harness.archives import tar

from .harness.verdicts import assert_failure, assert_failure_was_heard, assert_success, wait_for_listeners

STATE = "/var/lib/bootstrap-agent"


@pytest.fixture
def machine(machine):
    machine.write("/etc/fstab", f"tmpfs {STATE} tmpfs size=4m,mode=755 0 0\n")
    return machine


def test_a_step_that_fills_the_disk_signals_failure(machine, aws):
    machine.configure(f"steps: [{{run: head -c 8M /dev/zero > {STATE}/filler}}]")
    machine.boot()

    assert_failure(machine, aws)
    assert 0 < int(machine.run(f"stat -c %s {STATE}/filler").stdout) <= 4 * 2**20


def test_a_success_that_cannot_be_stored_is_a_failure(machine, aws):
    # A remount is refused while the agent has files open there. tests/power forces one.
    machine.configure(f"steps: [{{run: mount --bind -o ro {STATE} {STATE}}}]")
    machine.boot()

    wait_for_listeners(machine, aws)
    machine.run(f"umount --lazy {STATE}")  # The marker is still owed.

    assert_failure(machine, aws)
    assert machine.status()["reason"]["code"] == "state_unwritable"


def test_the_guard_signals_after_a_step_removes_the_agent(machine, aws):
    machine.configure("steps: [{run: 'rm -r /opt/bootstrap-agent/lib; kill -KILL $PPID'}]")
    machine.boot()

    assert_failure_was_heard(machine, aws)
    assert not machine.exists("/opt/bootstrap-agent/lib")


def test_an_archive_unpacks_across_a_mount_below_its_target(machine, aws):
    aws.s3.put("b", "app.tgz", tar(("top", b"1"), ("data/new/run", b"2", 0o755), ("data/link", "-> new/run")))
    machine.configure(
        """steps:
        - run: mkdir -p /srv/app/data; mount -t tmpfs -o size=1m tmpfs /srv/app/data
        - {fetch: s3://b/app.tgz, to: /srv/app, extract: true, owner: nobody}
        """
    )
    machine.boot()

    assert_success(machine, aws)
    found = machine.run("cd /srv/app; cat top data/link; echo; stat -c '%U %a' data/new/run; ls -A data").stdout
    assert found.split() == ["12", "nobody", "755", "link", "new"]
