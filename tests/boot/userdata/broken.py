"""Hosts that do not work, although most of them look fine to cloud-init."""

import base64
import gzip

from harness.userdata import LINE, cloud_config, multipart, script

from .case import Case
from .images import AWAITS_CLOUD_INIT, DAEMON, ECS, EKS, NODE_CONFIG, VENDORS_AGENT, service

STRICT = "set -euo pipefail"
BANNERS = ("Cloud-init v.", "ci-info", "SSH HOST KEY")
BAD_FILE = {"path": "/etc/app.conf", "content": "x", "owner": "no-such-user"}

BROKEN = {
    "ECS host with a wrong cluster": Case(
        script(LINE, "echo ECS_CLUSTER=prdo >>/etc/ecs/ecs.config"),
        image=ECS,
        code="unit_failed",
        shows=("ecs.service has failed: exit 5", "ClusterNotFoundException"),
    ),
    "EKS node whose NodeConfig is refused": Case(
        multipart(script(LINE), ("application/node.eks.aws", NODE_CONFIG.replace("cidr", "range"))),
        image=EKS,
        code="unit_failed",
        shows=("nodeadm-config.service has failed", "CIDR is missing"),
    ),
    "vendor's agent that ends just after its start": Case(
        script(LINE, STRICT, "systemctl enable --now monitor-agent"),
        image=VENDORS_AGENT,
        code="unit_failed",
        shows=("monitor-agent.service has failed: exit 255", "no API key is configured"),
    ),
    "CI runner whose registration fails": Case(
        cloud_config(runcmd=[LINE, "systemctl enable --now runner", "echo all done"]),
        image={
            **service("register", "echo 'the token has expired'; exit 1", service="Type=oneshot"),
            **service("runner", DAEMON, unit="Requires=register.service\nAfter=register.service"),
        },
        code="unit_failed",
        shows=("register.service has failed", "the token has expired"),
    ),
    "unit that reaches its start limit": Case(
        script(LINE, "systemctl enable --now app"),
        image=service("app", "echo 'address already in use'; exit 1", service="Restart=on-failure"),
        code="unit_failed",
        shows=("app.service has failed", "address already in use"),
    ),
    "server that never answers": Case(
        script(f"{LINE} --deadline 45s --ready http://127.0.0.1:8080/health"),
        code="deadline_exceeded",
        shows=("127.0.0.1:8080",),
    ),
    "no data source": Case(
        script("touch /root/done"),
        image={**AWAITS_CLOUD_INIT, "/etc/cloud/ds-identify.cfg": "policy: enabled\n"},
        settings={"datasource_list": ["ConfigDrive", "None"]},
        shows=("never got the userdata",),
    ),
    "gzipped script that is still in base64": Case(
        base64.b64encode(gzip.compress(script("touch /root/done").encode())),
        image=AWAITS_CLOUD_INIT,
        shows=("still in base64",),
    ),
    "script with a byte-order mark": Case(
        "\ufeff" + script("touch /root/done"),
        image=AWAITS_CLOUD_INIT,
        shows=("byte-order mark",),
    ),
    "script for an interpreter that is not there": Case(
        "#!/usr/bin/pwsh\nWrite-Host hello\n",
        image=AWAITS_CLOUD_INIT,
        shows=("script part-001 could not be started",),
    ),
    "cloud-config that is not YAML": Case(
        "#cloud-config\nruncmd:\n  - echo one\n - echo two\n",
        image=AWAITS_CLOUD_INIT,
        shows=("not valid YAML at its line 4",),
    ),
    "cloud-config with an accent in a MIME part": Case(
        multipart("#cloud-config\n# café\nruncmd: [touch /root/done]", script(LINE)),
        shows=("could not read the cloud-config in part-001",),
    ),
    "template that does not render": Case(
        multipart(("text/jinja2", "## template: jinja\n#!/bin/sh\necho {{ ds.nothing.here }}"), script(LINE)),
        shows=("template part-001",),
    ),
    "script that a list of modules leaves out": Case(
        multipart(cloud_config(bootcmd=[LINE], cloud_final_modules=["final-message"]), script("true")),
        shows=("script part-002 never ran",),
    ),
    "fs_setup on a device that is not there": Case(
        cloud_config(
            fs_setup=[{"device": "/dev/xvdq", "filesystem": "ext4", "label": "data"}],
            mounts=[["/dev/xvdq", "/data"]],
            runcmd=[LINE],
        ),
        shows=("/data is not mounted",),
    ),
    "package that does not exist": Case(
        cloud_config(packages=["no-such-package"], runcmd=[LINE]),
        image={"/usr/local/sbin/apt-get": '#!/bin/sh\ncase "$*" in *install*) echo "E: no package"; exit 100; esac\n'},
        shows=("module package_update_upgrade_install failed",),
    ),
    "file that was not written, and then a plain run": Case(
        cloud_config(write_files=[BAD_FILE], runcmd=["bootstrap-agent run"]),
        image={"/etc/bootstrap-agent/config.yaml": "steps: [{run: 'true'}]"},
        shows=("module write_files failed", "no-such-user"),
    ),
    "boothook that fails": Case(
        multipart(("text/cloud-boothook", "#!/bin/sh\nexit 1"), script(LINE)),
        shows=("boothook part-001 failed",),
    ),
    "bootcmd that fails": Case(
        multipart(cloud_config(bootcmd=["echo 'mkfs: no such device'; exit 4"]), script(LINE, "echo later")),
        shows=("module bootcmd failed: exit 4", "mkfs: no such device"),
        hides=BANNERS,
    ),
    "script that sends its output elsewhere": Case(
        script(
            LINE,
            "exec > >(tee /var/log/user-data.log | logger -t user-data -s 2>/dev/console) 2>&1",
            "echo 'chef-client: the cookbook is missing'",
            "exit 3",
        ),
        shows=("script part-001 failed: exit 3", "the cookbook is missing"),
        hides=BANNERS,
    ),
    "part that fails before a talkative one": Case(
        multipart(
            script(LINE),
            script("echo 'E: Unable to locate package cuda'", "exit 100"),
            script("seq --format 'later line %g' 200"),
        ),
        shows=("script part-002 failed: exit 100", "Unable to locate package cuda"),
        hides=(*BANNERS, "later line 200"),
    ),
    "script that is killed": Case(
        script(LINE, "echo 'building the module'", "kill -KILL $$"),
        shows=("script part-001 failed", "KILL", "building the module"),
        hides=BANNERS,
    ),
    "script that never ends": Case(
        script(f"{LINE} --deadline 20s", "tail -f /dev/null"),
        code="deadline_exceeded",
        shows=("in script part-001", "still running: tail"),
    ),
    "script that waits for its own verdict": Case(
        script(LINE, STRICT, "bootstrap-agent status --wait"),
        shows=("script part-001 failed: exit 2", "would never end"),
    ),
    "script whose own cfn-signal tells of a failure": Case(
        script(LINE, "false", "bootstrap-agent cfn-signal -e $? --stack web --resource Group"),
        shows=("its own cfn-signal sent FAILURE",),
    ),
    "driver install that reboots and exits 1": Case(
        script(LINE, "echo 'the module did not build'", "reboot", "exit 1"),
        boots=2,
        shows=("script part-001 failed: exit 1", "the module did not build"),
    ),
    "driver install that fails in its second boot": Case(
        script(
            LINE,
            "if [ ! -e /root/has-kernel ]; then",
            "  touch /root/has-kernel; rm /var/lib/cloud/instance/sem/config_scripts_user; reboot; exit 0",
            "fi",
            "echo 'no GPU was found'; exit 9",
        ),
        boots=2,
        shows=("script part-001 failed: exit 9", "no GPU was found"),
    ),
    "script that a forced reboot cuts off": Case(
        script(LINE, "sleep 3", "systemctl reboot --force --force", "sleep 60", "touch /root/done"),
        boots=2,
        shows=("stopped cloud-init in module scripts_user",),
    ),
}
