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


def test_a_new_mount_serves_whoever_the_directory_was_for_and_tells_of_what_it_hides(machine):
    steps = {
        "before": {"run": "install -d -m 1777 /srv/tmp /srv/old; install -d -m 700 -o daemon /srv/db; mkdir /srv/own"},
        "data": {"run": "touch /srv/db/table"},
        "tmp": {"mount": "/srv/tmp", "from": "/srv/new/tmp"},
        "db": {"mount": "/srv/db", "from": "/srv/new/db"},
        "a source that was there": {"mount": "/srv/old", "from": "/srv/own"},
        "home": {"mount": "/home/ann", "from": "/srv/new/ann"},
        "ann": {"user": "ann"},
        "an empty home that is no mount": {"directory": "/srv/empty"},
        "jailed": {"user": "jailed", "system": True, "home": "/srv/empty"},
    }
    machine.configure(config_of(steps))
    machine.boot()
    machine.wait_for_cloud_init()

    assert set(outcomes(machine.status()).values()) == {CHANGED}
    found = machine.run("stat -c '%U %a' /srv/tmp /srv/db /srv/old /home/ann /srv/empty").stdout.splitlines()
    assert found == ["root 1777", "daemon 700", "root 755", "ann 755", "root 755"]
    [warning] = machine.status()["warnings"]
    assert "the mount at /srv/db hides the files that were there" in warning


def takes_data(machine, point):
    """Without its mount, as at a boot where the volume is absent."""
    return machine.run(f"umount {point}; touch {point}/data", check=False).returncode == 0


def test_a_bare_mount_point_takes_no_data_unless_it_is_optional_or_the_image_is_cleaned(machine):
    steps = {
        "needed": {"mount": "/srv/needed", "from": "/srv/source"},
        "optional": {"mount": "/srv/optional", "from": "/srv/source", "optional": True},
        "by hand": {"run": "mkdir /srv/earlier; mount --bind /srv/source /srv/earlier"},
        "found mounted": {"mount": "/srv/earlier", "from": "/srv/source"},
        "at first needed": {"mount": "/srv/relaxed", "from": "/srv/source"},
        "then optional": {"mount": "/srv/relaxed", "from": "/srv/source", "optional": True},
        "onto itself": {"mount": "/srv/self", "from": "/srv/self", "options": "noexec"},
        "still mounted": {"mount": "/srv/kept", "from": "/srv/source"},
        "the mounts take data": {"run": "touch /srv/needed/one /srv/self/one"},
    }
    machine.configure(config_of(steps))
    machine.boot()
    machine.wait_for_cloud_init()
    machine.wait_for_agent_to_end()

    assert set(outcomes(machine.status()).values()) == {CHANGED, SAME}
    taken = {name: takes_data(machine, f"/srv/{name}") for name in ("needed", "earlier", "optional", "relaxed")}
    assert taken == {"needed": False, "earlier": False, "optional": True, "relaxed": True}

    machine.run("bootstrap-agent clean; touch /srv/needed/data /srv/earlier/data")

    assert takes_data(machine, "/srv/kept")


@pytest.mark.parametrize("debian", [DEBIAN_13], ids=str)
def test_needrestart_restarts_other_services_but_not_a_detached_run(machine, aws):
    machine.write("/etc/systemd/system/app.service", "[Service]\nExecStart=sleep infinity\n")
    machine.configure(f"steps: [{{run: systemctl start app}}, {{run: '{HOLD}'}}]")
    machine.boot(DETACH)
    wait_until_held(machine)
    app = machine.unit("app", "MainPID")
    ours = machine.agent_processes()

    machine.run(f"{UPGRADE_LIBC}; needrestart -l -r a")  # Ubuntu does this after unattended-upgrades.

    assert machine.unit("app", "MainPID") != app
    assert machine.unit("bootstrap-agent-run@launch", "MainPID") in map(str, ours)
    release(machine)
    assert_success(machine, aws)
