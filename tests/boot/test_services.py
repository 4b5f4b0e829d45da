"""`service`, against a real systemd and cloud-init."""

import pytest

from .harness.debian import DEBIAN_12, DEBIAN_13
from .harness.guest import DETACH
from .harness.outcomes import CHANGED, SAME, SKIPPED, assert_outcomes, check, config_of, outcomes
from .harness.sample import sampled
from .harness.verdicts import assert_success

UNITS = "/etc/systemd/system"
DEADLOCK = "cloud-final.service, which is waiting for this run, so it would never start; use `bootstrap-agent run --d"


def unit(order="", service="Type=notify\nNotifyAccess=all", install="WantedBy=multi-user.target"):
    """It notes each start in /root/NAME."""
    command = "ExecStart=sh -c 'echo >>/root/%p; systemd-notify --ready; exec sleep infinity'"
    return f"[Unit]\n{order}\n[Service]\n{service}\n{'' if 'ExecStart' in service else command}\n[Install]\n{install}\n"


def init_script(start, status):
    """As a package's does, it loads the library that hands each action back to systemctl."""
    header = "#!/bin/sh\n### BEGIN INIT INFO\n# Default-Start: 2 3 4 5\n### END INIT INFO\n. /lib/lsb/init-functions\n"
    return f"{header}case $1 in\nstart) {start};;\nstop) ;;\n{status}\n*) echo Usage: start or stop; exit 3;;\nesac\n"


def starts(machine, name):
    return len(machine.run(f"cat /root/{name}", check=False).stdout)


@pytest.mark.parametrize("debian", sampled([DEBIAN_12], [DEBIAN_13]), ids=str)
def test_a_service_is_started_once_restarted_once_and_never_waited_for_in_vain(machine):
    for name, text in {
        "job.service": unit(service="Type=oneshot\nExecStart=sh -c 'echo >>/root/job'"),
        "prune.service": unit(install=""),
        "prune.timer": "[Timer]\nOnActiveSec=1d\n[Install]\nWantedBy=timers.target\n",
        "bare.service": unit(install=""),
        "by-hand.service": unit(install=""),
        "helper.service": unit(install=""),
        "helped.service": unit("Wants=helper.service\nAfter=helper.service"),
        "dies.service": unit(service="ExecStart=sh -c 'echo port is taken; exit 3'"),
        "loops.service": unit(service="ExecStart=false\nRestart=always"),
        "refuses.service": unit(service="Type=oneshot\nExecStart=false"),
        "unmet.service": unit("ConditionPathExists=/etc/none"),
        "ecs.service": unit("After=cloud-final.service"),
        "sidecar.service": unit("Wants=ecs.service\nAfter=ecs.service"),
        "late.service": unit("After=cloud-init.target"),
        "unrelated.service": unit("After=ecs.service multi-user.target"),
    }.items():
        machine.write(f"{UNITS}/{name}", text)
    for name, text in {
        "old-dies": init_script("false &\n", "status) exit 3;;"),
        "old-rules": init_script("echo >>/root/old-rules; touch /run/rules", "status) test -e /run/rules;;"),
        "old-mute": init_script("true", ""),
    }.items():
        machine.write(f"/etc/init.d/{name}", text, 0o755)
    (machine.root / "etc/systemd/system/masked.service").symlink_to("/dev/null")
    app = {
        "unit": {
            "file": f"{UNITS}/app.service",
            "content": unit(install="WantedBy=multi-user.target\nAlias=web.service"),
        },
        "settings": {"file": "/etc/app.conf", "content": "1"},
        "app": {"service": "app", "restart_on": ["unit", "settings"]},
        "job": {"service": "job"},
        "timer": {"service": "prune.timer"},
    }
    cases = {
        **{name: (step, CHANGED) for name, step in app.items()},
        "no [Install]": ({"service": "bare"}, CHANGED),
        "not for the next boot": ({"service": "by-hand", "enabled": False}, CHANGED),
        "wants another": ({"service": "helped"}, CHANGED),
        "wanted by another": ({"service": "helper"}, SAME),
        "dies": ({"service": "dies"}, "dies.service ended right after it started (exit-code, status 3)"),
        "loops": ({"service": "loops"}, "loops.service ended right after it started"),
        "refuses": ({"service": "refuses"}, "refuses.service did not start"),
        "unmet": ({"service": "unmet"}, "a condition in its unit file is not met"),
        "init script": ({"service": "old-dies"}, "(/etc/init.d/old-dies status: it is not running)"),
        "with no daemon": ({"service": "old-rules"}, CHANGED),
        "with no status": ({"service": "old-mute"}, CHANGED),
        "masked": ({"service": "masked"}, "masked.service is masked"),
        "typo": ({"service": "ngnix"}, "ngnix.service does not exist"),
        "absent": ({"service": "ngnix", "state": "stopped"}, SKIPPED),
        "direct": ({"service": "ecs"}, f"ecs.service is ordered after {DEADLOCK}"),
        "pulled in": ({"service": "sidecar"}, f"after ecs.service is ordered after {DEADLOCK}"),
        "by a target": ({"service": "late"}, f"after cloud-init.target is ordered after {DEADLOCK}"),
        "after a unit with no job": ({"service": "unrelated"}, CHANGED),
        "queued": ({"service": "ecs", "block": False}, CHANGED),
        "queued again": ({"service": "ecs", "block": False}, SAME),
    }
    machine.configure(config_of({name: step for name, (step, _) in cases.items()}))
    machine.boot()
    machine.wait_for_cloud_init()

    assert_outcomes(outcomes(machine.status()), {name: expected for name, (_, expected) in cases.items()})
    down_after_reboot = [warning for warning in machine.status()["warnings"] if "down after a reboot" in warning]
    assert [warning.split()[0] for warning in down_after_reboot] == ["bare"]
    assert "port is taken" in machine.run("bootstrap-agent logs dies").stdout
    machine.wait_until(lambda: machine.unit("ecs") == "active", "the queued start")
    assert [starts(machine, name) for name in ("app", "job", "prune", "sidecar")] == [1, 1, 0, 0]
    assert machine.run("systemctl is-enabled app job prune.timer").stdout.split() == ["enabled"] * 3

    check(
        machine,
        {
            **{name: (step, SAME) for name, step in app.items()},
            "init script": ({"service": "old-rules"}, SAME),
            "unseen by systemd": ({"run": "rm /run/rules"}, CHANGED),
            "init script again": ({"service": "old-rules"}, CHANGED),
            "alias": ({"service": "web"}, SAME),
            "one": ({"file": "/etc/app.conf", "content": "2"}, CHANGED),
            "two": ({"file": "/etc/app.env", "content": "2"}, CHANGED),
            "restart": ({"service": "app", "restart_on": ["one", "two"]}, CHANGED),
            "after cloud-init": ({"service": "sidecar"}, CHANGED),
            "stop": ({"service": "sidecar", "state": "stopped"}, CHANGED),
            "off": ({"service": "ecs", "state": "stopped", "enabled": False}, CHANGED),
            "off again": ({"service": "ecs", "state": "stopped", "enabled": False}, SAME),
        },
    )
    assert [starts(machine, name) for name in ("app", "job", "sidecar", "old-rules")] == [2, 1, 1, 2]
    for name, enabled in (("sidecar", "enabled"), ("ecs", "disabled")):
        assert machine.unit(name) == "inactive"
        assert machine.unit(name, "UnitFileState") == enabled


def test_the_deadlock_is_seen_when_cloud_init_is_one_process_and_detaching_ends_it(machine, aws):
    # From 24.3, cloud-final only waits for cloud-init-main. Here it also holds up multi-user.target, as on older RHEL.
    variables = " ".join(f"{name}={value}" for name, value in machine.environment.items())
    machine.write(
        "/root/main",
        "until [ -e /run/final ]; do sleep 0.05; done\n"
        f"export {variables}\nbootstrap-agent run --again /root/foreground.json\n"
        f"sh -c '{DETACH.splitlines()[1]}'\ntouch /run/done\n",
    )
    machine.write(f"{UNITS}/cloud-init-main.service", "[Service]\nExecStart=sh /root/main\n")
    machine.write(
        f"{UNITS}/cloud-final.service",
        "[Unit]\nWants=cloud-init-main.service\nBefore=multi-user.target\n[Service]\nType=oneshot\nRemainAfterExit=yes\n"
        "ExecStart=sh -c 'touch /run/final; until [ -e /run/done ]; do sleep 0.05; done'\n",
    )
    machine.write(f"{UNITS}/multi-user.target.d/final.conf", "[Unit]\nWants=cloud-final.service\n")
    machine.write(f"{UNITS}/late.service", unit("After=multi-user.target", install=""))
    machine.write("/root/foreground.json", config_of({"late": {"service": "late"}}))
    machine.configure("steps: [{service: late}]")
    machine.boot()

    assert_success(machine, aws)
    assert_outcomes(outcomes(machine.status()["rerun"]), {"late": f"multi-user.target is ordered after {DEADLOCK}"})
    assert starts(machine, "late") == 1
