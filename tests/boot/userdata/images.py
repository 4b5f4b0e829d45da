"""What an image brings, as files by path. The units are ordered and restarted as their vendors' are."""

# Debian orders cloud-final after multi-user.target, so that target cannot wait for a unit that follows cloud-final.
TARGET = "cloud-init.target"
AWAITS_CLOUD_INIT = {"/etc/bootstrap-agent/after-cloud-init.json": '{"builder": "i-builder"}'}


def unit_text(command, unit="", service=""):
    return f"[Unit]\n{unit}\n[Service]\nExecStart={command}\n{service}\n[Install]\nWantedBy={TARGET}\n"


def service(name, program, *, unit="", service="", enabled=False):
    """`program` is shell text."""
    path = f"/usr/lib/systemd/system/{name}.service"
    files = {
        f"/usr/libexec/{name}": f"#!/bin/sh\n{program}\n",
        path: unit_text(f"/usr/libexec/{name}", unit, service),
    }
    if enabled:
        files[f"/etc/systemd/system/{TARGET}.wants/{name}.service"] = Link(path)
    return files


class Link(str):
    """The target of a symbolic link."""


DAEMON = "exec sleep infinity"
# A test that holds a host back from its cluster makes this file, and later removes it.
UNREACHABLE = "/etc/cluster-is-unreachable"
_REACH_THE_CLUSTER = f"while [ -e {UNREACHABLE} ]; do sleep 0.2; done"

ECS = {
    "/etc/ecs/ecs.config": "",
    "/srv/ecs/v1/metadata": "{}",
    **service(
        "ecs",
        f"""
        sleep 1
        if [ "$ECS_CLUSTER" != prod ]; then
            echo "Unable to register as a container instance: ClusterNotFoundException"
            exit 5
        fi
        {_REACH_THE_CLUSTER}
        exec python3 -m http.server --bind 127.0.0.1 --directory /srv/ecs 51678
        """,
        unit="After=cloud-final.service",
        service="EnvironmentFile=-/etc/ecs/ecs.config\nRestart=on-failure\nRestartSec=10\nRestartPreventExitStatus=5",
        enabled=True,
    ),
}

EKS = {
    **service(
        "nodeadm-config",
        """
        zcat -f /var/lib/cloud/seed/nocloud/user-data | grep -q 'cidr:' && exit
        echo "Command failed: CIDR is missing in cluster configuration"
        exit 1
        """,
        unit="Before=cloud-init.service cloud-init-network.service\nDefaultDependencies=no",
        service="Type=oneshot\nRemainAfterExit=yes",
        enabled=True,
    ),
    **service(
        "nodeadm-run",
        "sleep 1; systemctl start kubelet",
        unit="After=nodeadm-config.service cloud-final.service\nRequires=nodeadm-config.service",
        service="Type=oneshot",
        enabled=True,
    ),
    **service(
        "kubelet",
        f"{_REACH_THE_CLUSTER}; mkdir -p /etc/cni/net.d; touch /etc/cni/net.d/10-aws.conflist; {DAEMON}",
        service="Restart=on-failure\nRestartSec=5",
    ),
}
NODE_CONFIG = """\
apiVersion: node.eks.aws/v1alpha1
kind: NodeConfig
spec:
  cluster:
    name: prod
    cidr: 10.100.0.0/16
"""

# It needs a key, and ends soon after its start if it has none.
VENDORS_AGENT = {
    "/etc/monitor-agent/agent.yaml": "",
    **service(
        "monitor-agent",
        f"""
        grep -q 'api_key: .' /etc/monitor-agent/agent.yaml && {DAEMON}
        sleep 2
        echo "no API key is configured"
        exit 255
        """,
    ),
}
