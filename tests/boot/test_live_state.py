"""Steps judge the host as it is now, and the host's own habits do not fail a run."""

import pytest

from .harness.debian import DEBIAN_13
from .harness.guest import DETACH
from .harness.outcomes import CHANGED, SAME, assert_outcomes, config_of, outcomes
from .harness.steps import HOLD, release, wait_until_held
from .harness.verdicts import assert_success

# As an upgrade of the library does, to each process that has it mapped.
UPGRADE_LIBC = "cd /usr/lib/*-linux-gnu; cp -p libc.so.6 new; mv new libc.so.6"


def test_a_mount_is_put_right_and_a_command_under_su_is_stopped_before_its_retry(machine):
    data = {"mount": "/srv/data", "from": "/srv/source", "options": "noexec,nodev"}
    # The second attempt passes only if the first one's child has gone.
    twice = "if [ -e /run/tried ]; then ! pgrep -f '^sleep 600'; else touch /run/tried; su - -c 'sleep 600'; fi"
    cases = {
        "mount": (data, CHANGED),
        "again": (data, SAME),
        "loosen": ({"run": "mount -o remount,bind,exec /srv/data"}, CHANGED),
        "put right": (data, CHANGED),
        "noexec": ({"run": "findmnt -no OPTIONS /srv/data | grep nodev,noexec"}, CHANGED),
        "from a noexec source": ({"mount": "/srv/tools", "from": "/srv/data/tools", "options": "exec"}, CHANGED),
        "exec": ({"run": "cp /bin/true /srv/tools; /srv/tools/true"}, CHANGED),
        "read-only source": ({"run": "mkdir /srv/ro; mount -t tmpfs -o ro,size=1m tmpfs /srv/ro"}, CHANGED),
        "cannot": ({"mount": "/srv/rw", "from": "/srv/ro", "options": "rw"}, "the kernel did not make /srv/rw rw"),
        "left nothing": ({"run": "! grep /srv/rw /proc/mounts /etc/fstab"}, CHANGED),
        "inner": ({"mount": "/srv/outer/inner", "from": "/srv/source"}, CHANGED),
        "cover it": ({"mount": "/srv/outer", "from": "/srv/other"}, CHANGED),
        "inner again": ({"mount": "/srv/outer/inner", "from": "/srv/source"}, CHANGED),
        "seen": ({"run": "test -e /srv/outer/inner/tools/true"}, CHANGED),
        "su": ({"run": twice, "timeout": 5, "retries": 1, "retry_delay": 0}, CHANGED),
    }
    machine.configure(config_of({name: step for name, (step, _) in cases.items()}))
    machine.boot()
    machine.wait_for_cloud_init()

    assert_outcomes(outcomes(machine.status()), {name: expected for name, (_, expected) in cases.items()})


@pytest.mark.parametrize("debian", [DEBIAN_13], ids=str)
def test_needrestart_restarts_other_services_but_not_a_detached_run(machine, aws):
    machine.write("/etc/systemd/system/app.service", "[Service]\nExecStart=sleep infinity\n")
    machine.configure(f"steps: [{{run: systemctl start app}}, {{run: '{HOLD}'}}]")
    machine.boot(DETACH)
    wait_until_held(machine)
    app, ours = machine.unit("app", "MainPID"), machine.agent_processes()

    machine.run(f"{UPGRADE_LIBC}; needrestart -l -r a")  # as after unattended-upgrades, on Ubuntu

    assert machine.unit("app", "MainPID") != app
    assert machine.unit("bootstrap-agent-run@launch", "MainPID") in map(str, ours)
    release(machine)
    assert_success(machine, aws)
