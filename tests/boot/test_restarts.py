"""A `service` with no `restart_on`, whose daemon was up before its settings were written."""

import json

import pytest

from .harness.outcomes import CHANGED, SAME, config_of, outcomes, published, run_again
from .harness.repositories import build_deb

UNITS = "/etc/systemd/system"
INSTALL = "[Install]\nWantedBy=multi-user.target\n"
# Each of these is up from the boot. Then the launch makes the change, and has a `service` step for it.
RESTARTED = {
    "by-name": {"file": "/etc/by-name/conf.d/site.conf", "content": "new"},
    "by-command": {"run": "sed -i s/old/new/ /etc/by-command.conf"},
    "by-removal": {"run": "rm /etc/by-removal/default"},
    "by-unit": {"edit": f"{UNITS}/by-unit.service", "section": "Service", "line": "Nice=1"},
    "by-drop-in": {"file": f"{UNITS}/by-drop-in.service.d/nice.conf", "content": "[Service]\nNice=1\n"},
    "by-variables": {"file": "/srv/first.env", "content": "A=1\n"},
    "by-group": {"user": "daemon", "groups": ["adm"]},
}
LEFT_ALONE = {
    "same": {"file": "/etc/same/site.conf", "content": "old"},
    "unrelated": {"file": "/etc/other.conf", "content": "new"},
    "another-user": {"user": "bin", "groups": ["adm"]},
    "declined": {"file": "/etc/declined.conf", "content": "new"},
    "job": {"file": "/etc/job.conf", "content": "new"},
    "refuses": {"file": "/etc/refuses.conf", "content": "new"},
}


def daemon(unit="", service=""):
    """It notes each start in /root/NAME."""
    commands = "ExecStartPre=+sh -c 'echo >>/root/%p'\nExecStart=sleep infinity"
    return f"[Unit]\n{unit}\n[Service]\n{commands}\n{service}\n{INSTALL}"


def oneshot(unit=""):
    return f"[Unit]\n{unit}\n[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=sh -c 'echo >>/root/%p'\n{INSTALL}"


def starts(machine, *names):
    return {name: len(machine.read(f"/root/{name}")) for name in names}


def write_units(machine, units):
    for name, text in units.items():
        machine.write(f"{UNITS}/{name}.service", text)
    wanted = " ".join(f"{name}.service" for name in units)
    machine.write(f"{UNITS}/cloud-final.service.d/up.conf", f"[Unit]\nWants={wanted}\nAfter={wanted}\n")


def test_a_daemon_is_restarted_for_its_own_settings_but_only_before_service(machine, tmp_path):
    units = {name: daemon() for name in (*RESTARTED, *LEFT_ALONE)}
    units["by-variables"] = daemon(service="EnvironmentFile=-/srv/first.env\nEnvironmentFile=-/srv/second.env")
    units["by-group"] = daemon(service="User=daemon")
    units["another-user"] = daemon(service="User=nobody")
    units["job"] = oneshot()
    units["refuses"] = daemon("RefuseManualStop=yes")
    units["db"] = oneshot()
    units["db-main"] = daemon("PartOf=db.service")
    write_units(machine, units)
    for path in ("/etc/by-command.conf", "/etc/by-removal/default", "/etc/same/site.conf"):
        machine.write(path, "old")
    files = {
        "lib/systemd/system/cached.service": daemon(),
        "etc/store/store.conf": "old",
        "etc/logrotate.d/store": "",
        "DEBIAN/postinst": "#!/bin/sh\nsystemctl daemon-reload; systemctl start cached\n",
    }
    build_deb(machine, tmp_path, "store", "1", {}, files)
    steps = {
        "package": {"package": "/srv/repo/store-1.deb"},
        "another package's": {"file": "/etc/logrotate.d/other", "content": "new"},
        "enable": {"service": "cached"},
        "file": {"file": "/etc/store/conf.d/size.conf", "content": "new"},
        "service": {"service": "cached"},
        "service again": {"service": "cached"},
        "cluster": {"file": "/etc/db-main.conf", "content": "new"},
        "db": {"service": "db"},
    }
    for name, change in {**RESTARTED, **LEFT_ALONE}.items():
        steps[f"change {name}"] = change
        steps[name] = {"service": name}
    steps["declined"]["restart_on"] = []
    machine.configure(config_of(steps))
    machine.boot()
    machine.wait_for_cloud_init()

    status = published(machine)
    assert set(outcomes(status).values()) == {CHANGED, SAME}, outcomes(status)
    assert starts(machine, "cached", "db-main", *RESTARTED) == dict.fromkeys(["cached", "db-main", *RESTARTED], 2)
    assert starts(machine, "db", *LEFT_ALONE) == dict.fromkeys(["db", *LEFT_ALONE], 1)
    assert "as /etc/store/conf.d/size.conf changed" in machine.run("bootstrap-agent logs service").stdout
    assert [warning.split()[0] for warning in status["warnings"]] == ["job.service", "refuses.service"]

    run_again(machine, {"file": {**steps["file"], "content": "newer"}, "service": steps["service"]})

    assert starts(machine, "cached") == {"cached": 2}
    assert "cached.service was not restarted" in published(machine)["rerun"]["warnings"][0]


@pytest.mark.parametrize("later", ["run --again", "leaving a warm pool"])
def test_a_change_that_the_launch_made_counts_until_the_instance_serves(machine, aws, later):
    write_units(machine, {"app": daemon()})
    settings = {"file": "/etc/app.conf", "content": "new"}
    if later == "run --again":
        steps = [settings, {"run": "test -e /root/mended"}, {"service": "app"}]
        machine.configure(json.dumps({"on_failure": "keep", "steps": steps}))
    else:
        aws.add_group(warm_pool="Running")
        machine.configure(json.dumps({"steps": [settings], "on_service": [{"service": "app"}]}))
    machine.boot()
    machine.wait_for_cloud_init()
    assert starts(machine, "app") == {"app": 1}

    if later == "run --again":
        machine.run("touch /root/mended; bootstrap-agent run --again")
    else:
        aws.group.leave_warm_pool()
        machine.wait_until(lambda: len(aws.group.results) == 2, "the second launch hook to be answered")

    assert starts(machine, "app") == {"app": 2}
