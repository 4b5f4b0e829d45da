"""A template with every section boots both ways: with its userdata as it is, and with `run --init`."""

import io
import json
import re
import tarfile
from pathlib import Path

import pytest
import yaml

from .harness.settings import set_default_environment
from .harness.verdicts import assert_success
from .test_daemons import AFTER_CLOUD_FINAL
from .test_packages import build

ONE_LINE = "#!/bin/sh\nbootstrap-agent run --init --init-resource Template --configsets all\n"
SERVE = b"#!/bin/sh\necho $1 >> /run/starts\nexec sleep infinity\n"
FIRST_STARTS = ["account", "command", "file", "package", "source", "till"]
# What templates write for themselves, where the helpers came without a unit.
OWN_UNIT = "[Service]\nType=simple\nExecStart=/usr/local/bin/cfn-hup\nRestart=always\n"


def deploy(aws, greeting):
    """As CloudFormation would: with the functions resolved, and every scalar as text. Returns the userdata."""
    values = {"AWS::StackName": aws.stack.name, "AWS::Region": aws.instance.region, "Role": aws.instance.role}
    values["Greeting"] = greeting

    class Loader(yaml.BaseLoader):
        pass

    Loader.add_constructor("!Ref", lambda _, node: values.get(node.value))
    Loader.add_constructor("!Sub", lambda _, node: re.sub(r"\$\{(.+?)\}", lambda name: values[name[1]], node.value))
    resource = yaml.load(Path(__file__).with_name("every-section.yaml").read_text(), Loader)["Resources"]["Template"]
    aws.stack.metadata["Template"] = resource["Metadata"]
    return resource["Properties"]["LaunchTemplateData"]["UserData"]["Fn::Base64"]


@pytest.fixture
def image(machine, aws, tmp_path):
    archive = io.BytesIO()
    member = tarfile.TarInfo("serve")
    member.size = len(SERVE)
    member.mode = 0o755
    member.uname = "shop"
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.addfile(member, io.BytesIO(SERVE))
    aws.s3.put("releases", "shop.tar.gz", archive.getvalue())
    machine.write("/srv/repo/Packages", "".join(build(machine, tmp_path, "shop", v) for v in ("1.0", "1.0.1")))
    machine.write("/etc/apt/sources.list", "deb [trusted=yes] file:/srv/repo ./\n")
    # Stands for the image's build, and gives one account a group that the template does not list.
    build_steps = "bootcmd: [bootstrap-agent install --cfn-helpers, usermod -aG audio games]\n"
    machine.write("/etc/cloud/cloud.cfg.d/95-image.cfg", build_steps)
    set_default_environment(machine.root, aws.environment())  # cfn-hup's unit needs these.
    aws.stack.resource_status["Template"] = "CREATE_COMPLETE"
    return machine


def wait_for_starts(machine, expected):
    machine.wait_until(lambda: sorted(machine.read("/run/starts").split()) == sorted(expected), f"starts: {expected}")


def wait_for_polling(machine, times):
    count = "grep -c 'polling stack' /var/log/cfn-hup.log"
    machine.wait_until(lambda: machine.run(count, check=False).stdout == f"{times}\n", "cfn-hup to poll")
    machine.wait_for_file("/var/lib/bootstrap-agent/runs/cfn-hup.json")


def assert_applied(machine):
    facts = {
        "dpkg-query -W -f '${Version}\n' shop": "1.0",
        "getent group web | cut -d: -f3": "451",
        "getent passwd shop | cut -d: -f3,6,7": "452:/srv/shop:/sbin/nologin",
        "test -e /srv/shop || echo no home": "no home",
        "id -nG games": "games web",
        "stat -c '%U %a' /opt/shop/serve": "shop 750",
        "stat -c '%U:%G %a' /etc/shop/greeting": "shop:web 640",
        "cat /tmp/who": "shop hello",
        "systemctl is-enabled shop@file cfn-hup | xargs": "enabled enabled",
        "ls /etc/rc2.d | grep -o 'S..till'": "S01till",
    }
    assert dict(zip(facts, machine.run("\n".join(facts)).stdout.splitlines())) == facts
    wait_for_starts(machine, FIRST_STARTS)
    wait_for_polling(machine, 1)


def test_with_its_userdata_unchanged_and_then_an_update(image, aws):
    image.boot(deploy(aws, "hello"))
    image.wait_for_cloud_init()

    assert aws.stack.signals == ["SUCCESS"], image.run("cat /var/log/cfn-init*").stdout
    assert aws.group.results == [], image.run("cat /var/log/cfn-init*").stdout
    assert_applied(image)

    deploy(aws, "goodbye")
    image.run("systemctl restart cfn-hup")  # The restart makes it poll now.

    wait_for_polling(image, 3)  # Its action has restarted it too.
    wait_for_starts(image, [*FIRST_STARTS, "file", "source"])
    assert image.read("/tmp/who") == "shop goodbye\n"
    assert image.read("/var/log/cfn-hup.log").count("action succeeded") == 1
    assert image.status()["phases"]["cfn_init"]["state"] == "succeeded"


def test_with_run_init_and_a_unit_of_its_own_for_cfn_hup(image, aws):
    deploy(aws, "hello")
    files = aws.stack.metadata["Template"]["AWS::CloudFormation::Init"]["hup"]["files"]
    files["/lib/systemd/system/cfn-hup.service"] = {"content": f"{OWN_UNIT}[Install]\nWantedBy=multi-user.target\n"}
    ecs = {"AWS::CloudFormation::Init": {"config": {"services": {"systemd": {"ecs": {"ensureRunning": "true"}}}}}}
    image.write("/etc/systemd/system/ecs.service", AFTER_CLOUD_FINAL)
    image.write("/var/lib/cloud/scripts/per-boot/ecs", f"#!/bin/sh\n! echo '{json.dumps(ecs)}' | cfn-init -\n", 0o755)
    image.boot(ONE_LINE)
    image.wait_for_cloud_init()

    status = image.status()
    assert status["reason"] is None
    assert "so it would never start" in status["phases"]["cfn_init"]["reason"]["message"]
    assert_applied(image)
    assert image.unit("cfn-hup", "Restart") == "always"
    assert image.unit("cfn-hup", "MainPID") == image.read("/var/run/cfn-hup.pid").strip()
    image.run("systemctl stop cfn-hup")
    assert_success(image, aws)
