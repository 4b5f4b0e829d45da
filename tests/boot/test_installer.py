"""packaging/install.sh, in a guest that has no network."""

import hashlib
import shutil
import zipfile

import pytest

from .harness.guest import NO_AGENT
from .harness.steps import HOLD, release, wait_until_held
from .harness.verdicts import assert_success, wait_for_listeners

WATCHER = "bootstrap-agent.service"
INSTALL = "sh /root/wheelhouse/install.sh"
FOOTPRINT = "readlink /opt/bootstrap-agent; ls /opt/bootstrap-agent.builds; cat /etc/systemd/system/bootstrap-agent*"


@pytest.fixture
def wheelhouse(machine, images):
    return shutil.copytree(images.wheelhouse, machine.on_disk("/root/wheelhouse"))


def alter(wheelhouse, additions, rehash=True):
    """Makes it another release, whose files end in these lines."""
    [wheel] = wheelhouse.glob("wheels/bootstrap_agent-*")
    old = hashlib.sha256(wheel.read_bytes()).hexdigest()
    with zipfile.ZipFile(wheel) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content + additions.get(name, "").encode())
    if rehash:
        [requirements] = wheelhouse.glob("requirements-*")
        requirements.write_text(requirements.read_text().replace(old, hashlib.sha256(wheel.read_bytes()).hexdigest()))
        sums = wheelhouse / "SHA256SUMS"
        names = sums.read_text().split()[1::2]
        sums.write_text("".join(f"{hashlib.sha256((wheelhouse / n).read_bytes()).hexdigest()}  {n}\n" for n in names))


def refused(machine, command):
    result = machine.run(command, check=False)
    assert result.returncode == 1, result
    return result.stdout + result.stderr


def test_it_waits_for_a_run_then_repeats_upgrades_and_uninstalls(machine, aws, wheelhouse):
    machine.configure(f"{{steps: [{{run: '{HOLD}'}}], on_terminate: [{{run: 'true'}}]}}")
    machine.boot()
    wait_until_held(machine)
    assert "a run is in progress" in refused(machine, INSTALL)
    release(machine)
    wait_for_listeners(machine, aws)
    machine.wait_for_cloud_init()
    machine.wait_until(lambda: machine.unit(WATCHER) == "active", "the watcher")
    footprint = machine.run(FOOTPRINT).stdout
    watcher = machine.unit(WATCHER, "MainPID")

    machine.run(f"{INSTALL} -- --cfn-helpers")

    assert machine.run(FOOTPRINT).stdout == footprint
    assert machine.unit(WATCHER, "MainPID") == watcher

    alter(wheelhouse, {"agent/__init__.py": '__version__ = "99"\n', f"agent/host/units/{WATCHER}": "# of 99\n"})
    machine.run(f"umask 077; {INSTALL}")

    as_nobody = "setpriv --reuid=nobody --clear-groups --regid=nogroup bootstrap-agent"
    assert machine.run(f"{as_nobody} status >/dev/null; {as_nobody} --version").stdout == "bootstrap-agent 99\n"
    unit = machine.read(f"/etc/systemd/system/{WATCHER}")
    assert "# of 99" in unit
    assert '"/opt/bootstrap-agent/bin/python"' in unit
    assert len(machine.run("ls /opt/bootstrap-agent.builds").stdout.split()) == 1
    machine.run("/opt/aws/bin/cfn-signal --help")
    machine.run("ls /opt/bootstrap-agent/lib/*/site-packages/boto3/s3/__pycache__/transfer.*")
    machine.wait_until(lambda: machine.unit(WATCHER, "MainPID") not in ("0", watcher), "a new watcher")

    machine.run("sh /opt/bootstrap-agent/install.sh --uninstall")

    places = "/opt /usr/local/bin /usr/lib/systemd /etc /var/lib /var/log /run"
    ours = f"find {places} -maxdepth 4 -name 'bootstrap-agent*' -o -name 'cfn-*'"
    kept = [f"/{parent}/bootstrap-agent" for parent in ("etc", "run", "var/lib", "var/log")]
    assert sorted(machine.run(ours).stdout.split()) == kept
    assert machine.agent_processes() == []
    machine.run(f"{INSTALL} --uninstall --purge")
    assert machine.run(ours).stdout == ""


def test_a_failed_upgrade_leaves_an_install_that_boots(machine, aws, wheelhouse):
    machine.configure("steps: [{run: 'true'}]")
    machine.boot(NO_AGENT)
    machine.wait_for_cloud_init()
    footprint = machine.run(FOOTPRINT).stdout

    # The latest failure that there can be: it is in place, and has written its units.
    fails_late = "_install = install\ndef install(arguments):\n    return _install(arguments) + 1\n"
    alter(wheelhouse, {"agent/cli/image.py": fails_late, f"agent/host/units/{WATCHER}": "# new\n"})
    output = refused(machine, INSTALL)
    assert f"wrote /etc/systemd/system/{WATCHER}" in output
    assert "the earlier install is as it was" in output

    alter(wheelhouse, {"agent/__init__.py": "# damaged on the way\n"}, rehash=False)
    assert "is damaged" in refused(machine, INSTALL)

    assert machine.run(FOOTPRINT).stdout == footprint
    machine.shut_down()
    machine.boot(instance_id="second")
    assert_success(machine, aws)


@pytest.mark.parametrize("flavour", ["pip_alone"])
def test_what_it_did_not_make_is_left_alone(machine, wheelhouse):
    machine.boot(NO_AGENT)

    for flags in ("", "--uninstall"):
        assert "was not made by this installer" in refused(machine, f"{INSTALL} {flags}")
    for flags in ("bootstrap-agent", "--prefix /", "--prefix", "--purge", "--upgrade"):
        assert machine.run(f"{INSTALL} --prefix /opt/other {flags}", check=False).returncode == 2, flags
    assert machine.run("ls /opt; bootstrap-agent --version >/dev/null").stdout == "bootstrap-agent\n"
