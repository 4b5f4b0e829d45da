"""Userdata that is not rewritten, under real cloud-init. ALL_BOOTS=1 plays each form in each case."""

import datetime
import itertools
import json

import pytest
from harness.userdata import LINE, cloud_config, multipart

from .harness.debian import DEBIAN_12, DEBIAN_13
from .harness.guest import NO_AGENT
from .harness.sample import sampled
from .harness.settings import SEED
from .harness.steps import HOLD, release, wait_until_held
from .harness.verdicts import assert_failure, assert_success, verdicts_tried

MODULES = {
    "cloud_final_modules": [
        *("package-update-upgrade-install", "scripts-per-boot", "scripts-user"),
        *("final-message", "power-state-change"),
    ]
}
BAD_FILE = {"write_files": [{"path": "/etc/x", "content": "x", "owner": "no-such-user"}]}
POWER_STATE = {"power_state": {"mode": "reboot"}}
UPGRADE = {"package_upgrade": True, "package_reboot_if_required": True}


FORMS = {
    "script": lambda body: f"#!/bin/sh\n{LINE}\n{body}\n",
    "bootcmd": lambda body: cloud_config(bootcmd=[LINE], runcmd=[body]),
    "runcmd": lambda body: cloud_config(runcmd=[LINE, body]),
    "multipart": lambda body: multipart("#!/bin/sh\ntrue", f"#!/bin/sh\n{LINE}", f"#!/bin/sh\n{body}"),
    "image": lambda body: f"#!/bin/sh\n{body}\n",
}


@pytest.fixture
def boot(machine, debian):
    """With the stages and modules that the other tests leave out. Keys go in the image, so that any form has them."""
    if debian is DEBIAN_12:
        machine.on_disk("/etc/systemd/system").joinpath("cloud-init-local.service").unlink()

    def boot(userdata, *, in_image=False, **keys):
        machine.write("/etc/cloud/cloud.cfg.d/95-case.cfg", json.dumps({**MODULES, **keys}))
        if in_image:
            machine.tell_every_unit_about_aws()
            machine.write("/etc/bootstrap-agent/after-cloud-init.json", '{"builder": "i-builder"}')
        machine.boot(userdata)

    return boot


def assert_failed_for(machine, aws, code, words):
    assert_failure(machine, aws)
    reason = json.loads(machine.read("/var/lib/bootstrap-agent/status.json"))["reason"]
    assert reason["code"] == code
    assert reason["step"] == "cloud-init"
    assert words in reason["message"]


def success(machine, aws, boot):
    aws.instance.pending_time -= datetime.timedelta(seconds=500)  # This makes a heartbeat due.
    boot(HOLD, apt_update=False)  # The key is deprecated, which is a warning.
    wait_until_held(machine)
    machine.wait_until(lambda: any(call.action == "RecordLifecycleActionHeartbeat" for call in aws.calls), "a beat")
    assert verdicts_tried(aws) == set()
    release(machine)
    assert_success(machine, aws)


def failing_script(machine, aws, boot):
    boot("echo the last words; exit 3")
    assert_failed_for(machine, aws, "cloud_init_failed", "failed: exit 3")
    assert "| the last words" in machine.run("bootstrap-agent status", check=False).stdout


def failing_module(machine, aws, boot):
    boot("true", **BAD_FILE)
    assert_failed_for(machine, aws, "cloud_init_failed", "module write")


def hang(machine, aws, boot):
    machine.configure("deadline: 30s")  # It counts from before cloud-init, which a busy host is slow to start.
    boot("sleep 600")
    assert_failed_for(machine, aws, "deadline_exceeded", "deadline of 30s")


def kill(machine, aws, boot, how="--signal=KILL"):
    boot(HOLD)
    wait_until_held(machine)
    unit = "cloud-init-main" if machine.unit("cloud-init-main") == "active" else "cloud-final"
    machine.run(f"systemctl kill {how} {unit}")
    assert_failed_for(machine, aws, "cloud_init_failed", "cloud-init was stopped in")


def term(machine, aws, boot):
    """cloud-init 25 then writes a result with no error."""
    kill(machine, aws, boot, "--signal=TERM --kill-whom=main")


def power_cut(machine, aws, boot):
    boot(HOLD)
    wait_until_held(machine)
    machine.kill()
    machine.boot(machine.on_disk(f"{SEED}/user-data").read_bytes())
    assert_failed_for(machine, aws, "cloud_init_failed", "a power cut stopped cloud-init in module scripts")


def reboot(machine, aws, boot):
    """The shutdown waits for a script, but not for ever."""
    boot(HOLD)
    wait_until_held(machine)
    machine.reboot()
    assert_failed_for(machine, aws, "cloud_init_failed", "a power cut stopped cloud-init in module scripts")


def power_state(machine, aws, boot):
    machine.configure("steps: [{run: 'test ! -e /run/first-boot'}]")
    boot("touch /run/first-boot", **POWER_STATE)
    assert_success(machine, aws)
    assert machine.boots == 2


def upgrade(machine, aws, boot, **keys):
    machine.write("/usr/local/sbin/apt-get", "#!/bin/sh\ntouch /run/reboot-required\n", 0o755)
    boot("touch /root/ran", **UPGRADE, **keys)
    machine.wait_for_boot(2)
    if not keys:
        assert_success(machine, aws)
        assert machine.exists("/root/ran")


def error_then_upgrade(machine, aws, boot):
    """The next boot's status has forgotten the error."""
    upgrade(machine, aws, boot, **BAD_FILE)
    assert_failed_for(machine, aws, "cloud_init_failed", "failed, before a reboot")


def second_stage(machine, aws, boot):
    script = "/var/lib/cloud/scripts/per-boot/second"
    boot(f"printf '#!/bin/sh\\nexit 1' >{script}; chmod +x {script}", **POWER_STATE)
    assert_failed_for(machine, aws, "cloud_init_failed", "script second failed")


def reboot_step(machine, aws, boot):
    """The line, on the next boot, must not have it go on before the system is up."""
    machine.configure("steps: [{reboot: true}, {run: systemctl is-active basic.target}]")
    boot("true")
    assert_success(machine, aws)


CASES = [success, failing_script, failing_module, hang, kill, power_cut]
RARER_CASES = [term, reboot, power_state, upgrade, error_then_upgrade, second_stage, reboot_step]
SAMPLE = [
    (DEBIAN_12, "script", failing_script),
    (DEBIAN_12, "runcmd", failing_module),
    (DEBIAN_12, "multipart", kill),
    (DEBIAN_12, "image", power_cut),
    (DEBIAN_12, "bootcmd", upgrade),
    (DEBIAN_13, "bootcmd", success),
    (DEBIAN_13, "image", hang),
]
EVERY = [
    *itertools.product((DEBIAN_12, DEBIAN_13), FORMS, CASES),
    *itertools.product((DEBIAN_12, DEBIAN_13), ("bootcmd", "image"), RARER_CASES),
    (DEBIAN_13, "script", term),
    (DEBIAN_13, "runcmd", power_state),
]


@pytest.mark.parametrize(
    ("debian", "form", "case"),
    sampled(SAMPLE, EVERY),
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_the_verdict_is_cloud_inits(machine, aws, boot, form, case):
    case(machine, aws, lambda body, **keys: boot(FORMS[form](body), in_image=form == "image", **keys))


def test_an_image_spares_its_builder_and_gives_way_to_a_run_of_the_userdatas_own(machine, aws, boot):
    machine.tell_every_unit_about_aws()
    boot(NO_AGENT)
    machine.wait_for_cloud_init()
    machine.run("bootstrap-agent install --after-cloud-init; echo 'steps: [{run: touch /root/ran}]' >/root/own.yaml")
    machine.reboot()
    machine.wait_for_cloud_init()
    machine.wait_for_agent_to_end()
    assert not machine.exists("/var/lib/bootstrap-agent/runs")
    machine.shut_down()
    aws.instance.id = "i-0fedcba9876543210"
    aws.add_stack()
    aws.add_group()

    awaited = "until grep -qs cloud_init /var/lib/bootstrap-agent/runs/launch/steps.jsonl; do sleep 0.1; done"
    machine.boot(f"#!/bin/sh\n{awaited}\nbootstrap-agent run --detach /root/own.yaml\n", aws.instance.id)

    assert_success(machine, aws)
    assert machine.exists("/root/ran")
