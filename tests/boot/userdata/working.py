"""Hosts that work, and look odd. A failure here would take a fleet down."""

import gzip

from harness.userdata import LINE, cloud_config, multipart, script

from .case import Case
from .images import AWAITS_CLOUD_INIT, DAEMON, ECS, EKS, NODE_CONFIG, VENDORS_AGENT, service, unit_text

STRICT = "set -euo pipefail"
DONE = "touch /root/done"
IS_DONE = "test -e /root/done"
BUILDERS_LOG = """\
2021-03-04 05:06:07,890 - util.py[WARNING]: Running module scripts-user (<module 'cc_scripts_user'>) failed
2021-03-04 05:06:07,891 - util.py[WARNING]: Failed fetching userdata from url
"""
BUILDERS_SIGNAL = (
    "2999-03-04 05:06:07,890 [DEBUG] Signaling resource Group in stack web with unique ID builder and status {}\n"
)

WORKING = {
    "ECS host": Case(
        script(LINE, "echo ECS_CLUSTER=prod >>/etc/ecs/ecs.config", "systemctl enable --now --no-block ecs"),
        image=ECS,
        proof="systemctl is-active ecs",
    ),
    "ECS image with its agent turned off": Case(
        script(LINE, "echo ECS_CLUSTER=none >>/etc/ecs/ecs.config", "systemctl disable --now --no-block ecs", DONE),
        image=ECS,
        proof=IS_DONE,
    ),
    "EKS node": Case(
        multipart(script(LINE), ("application/node.eks.aws", NODE_CONFIG)),
        image=EKS,
        proof="systemctl is-active kubelet",
    ),
    "EKS node whose userdata is a bare NodeConfig": Case(
        NODE_CONFIG,
        image={**EKS, **AWAITS_CLOUD_INIT},
        proof="systemctl is-active kubelet",
    ),
    "kubelet that restarts until kubeadm joins it": Case(
        script(LINE, STRICT, "systemctl enable --now kubelet"),
        image=service("kubelet", "exit 1", unit="StartLimitIntervalSec=0", service="Restart=always\nRestartSec=3"),
        warning="kubelet.service has ended, and systemd keeps starting it again",
    ),
    "failed unit that the image brought": Case(
        script(LINE, DONE),
        image=service("kdump", "exit 1", service="Type=oneshot", enabled=True),
        proof=IS_DONE,
        warning="kdump.service has failed",
    ),
    "application whose code CodeDeploy will bring": Case(
        script(
            LINE,
            f"cat >/etc/systemd/system/app.service <<END\n{unit_text('/opt/app/start')}END",
            "systemctl daemon-reload",
            "systemctl enable --now codedeploy-agent app",
        ),
        image=service("codedeploy-agent", DAEMON),
        warning="app.service has failed",
    ),
    "vendor's agent with its key": Case(
        cloud_config(
            write_files=[{"path": "/etc/monitor-agent/agent.yaml", "content": "api_key: 0123"}],
            runcmd=[LINE, ["systemctl", "enable", "--now", "monitor-agent"]],
        ),
        image=VENDORS_AGENT,
        proof="systemctl is-active monitor-agent",
    ),
    "vendor's agent that is ignored": Case(
        script(f"{LINE} --ignore monitor-agent", "systemctl enable --now monitor-agent"),
        image=VENDORS_AGENT,
        warning="monitor-agent.service has failed",
    ),
    "module that is ignored": Case(
        cloud_config(timezone="Mars/Olympus", runcmd=[f"{LINE} --ignore timezone", DONE]),
        proof=IS_DONE,
        warning="module timezone failed",
    ),
    "driver install that ends in reboot": Case(
        script(LINE, STRICT, "echo 'blacklist nouveau' >/etc/nouveau.conf", DONE, "reboot"),
        boots=2,
        proof=IS_DONE,
    ),
    "driver install in two boots": Case(
        script(
            LINE,
            "if [ ! -e /root/has-kernel ]; then",
            "  touch /root/has-kernel; rm /var/lib/cloud/instance/sem/config_scripts_user; reboot; exit 0",
            "fi",
            DONE,
        ),
        boots=2,
        proof=IS_DONE,
    ),
    "driver install that leaves the graphical target": Case(
        script(LINE, STRICT, "systemctl isolate multi-user.target", DONE),
        proof=IS_DONE,
    ),
    "bootcmd that reboots once for a kernel argument": Case(
        cloud_config(bootcmd=["[ -e /root/tuned ] || { touch /root/tuned; reboot; sleep 30; }"], runcmd=[DONE]),
        image=AWAITS_CLOUD_INIT,
        boots=2,
        proof=IS_DONE,
    ),
    "upgrade that reboots before the scripts": Case(
        multipart(cloud_config(package_upgrade=True, package_reboot_if_required=True), script(LINE, DONE)),
        image={"/usr/local/sbin/apt-get": "#!/bin/sh\ntouch /run/reboot-required\n"},
        boots=2,
        proof=IS_DONE,
    ),
    "CI runner left in the background": Case(
        script(LINE, STRICT, "nohup sleep 1234 >/var/log/runner.log 2>&1 &", "shutdown -h +120"),
        proof="pgrep -xf 'sleep 1234'",
    ),
    "configuration manager that prints errors and goes on": Case(
        script(
            LINE,
            "echo 'fatal: [localhost]: FAILED! => {\"changed\": false}'; echo '...ignoring'",
            "echo 'Traceback (most recent call last):' >&2",
            "echo \"$(date '+%F %T'),000 - util.py[WARNING]: Failed to run module scripts-user\"",
            "(exit 2) || [ $? = 2 ]",
            DONE,
        ),
        proof=IS_DONE,
    ),
    "configuration manager that runs as a slow oneshot": Case(
        cloud_config(runcmd=[LINE, "systemctl enable --now --no-block converge"]),
        image=service("converge", f"sleep 8; {DONE}", unit="After=cloud-final.service", service="Type=oneshot"),
        proof=IS_DONE,
    ),
    "hardening that wipes the userdata and the logs": Case(
        script(
            LINE,
            "truncate -s 0 /var/log/cloud-init*.log /var/lib/cloud/instance/user-data.txt*",
            "touch /etc/cloud/cloud-init.disabled",
            'rm "$0"',
            DONE,
        ),
        proof=IS_DONE,
    ),
    "gzipped multipart with every kind of part": Case(
        gzip.compress(
            multipart(
                ("text/cloud-boothook", "#!/bin/sh\ntouch /root/1"),
                ("text/jinja2", "## template: jinja\n#!/bin/sh\necho {{ v1.instance_id }} >/root/2"),
                ("text/x-shellscript-per-boot", script("touch /root/3")),
                cloud_config(write_files=[{"path": "/root/4", "content": "", "defer": True}]),
                script(LINE, "exec > >(tee /var/log/user-data.log | logger -t user-data) 2>&1", "echo fine"),
            ).encode()
        ),
        proof="ls /root/1 /root/2 /root/3 /root/4",
    ),
    "no userdata": Case("", image=AWAITS_CLOUD_INIT),
    "userdata that is plain data": Case(
        "touch /x",
        image=AWAITS_CLOUD_INIT,
        warning="cloud-init takes the userdata for plain data",
    ),
    "nofail mount of a volume that is absent": Case(
        cloud_config(mounts=[["LABEL=scratch", "/scratch", "ext4", "defaults,nofail", "0", "2"]], runcmd=[LINE]),
        warning="/scratch is not mounted",
    ),
    "two parts with a runcmd each": Case(
        multipart(cloud_config(runcmd=["touch /root/lost"]), cloud_config(runcmd=[DONE]), script(LINE)),
        proof=f"{IS_DONE} && test ! -e /root/lost",
        warning="cloud-init drops the runcmd of part-001",
    ),
    "power_state that the image's condition calls off": Case(
        cloud_config(power_state={"mode": "reboot"}, runcmd=[LINE]),
        settings={"power_state": {"mode": "reboot", "condition": "test -f /run/cloud-init-selinux-reboot"}},
        warning="add `condition: true`",
    ),
    "power_state that follows that advice": Case(
        cloud_config(power_state={"mode": "reboot", "condition": True}, runcmd=[LINE]),
        settings={"power_state": {"mode": "reboot", "condition": "test -f /run/cloud-init-selinux-reboot"}},
        boots=2,
    ),
    "logs that the image's builder left": Case(
        script(LINE, DONE),
        image={
            "/var/log/cloud-init.log": BUILDERS_LOG,
            "/var/log/cfn-init.log": BUILDERS_SIGNAL.format("FAILURE") + BUILDERS_SIGNAL.format("SUCCESS"),
        },
        proof=IS_DONE,
    ),
}
