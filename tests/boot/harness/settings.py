"""What makes a Debian root a test guest: quick to boot, and with nowhere to call but loopback."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from .overlay import write

SEED = "/var/lib/cloud/seed/nocloud"

CLOUD_INIT = """\
datasource_list: [NoCloud]
network: {config: disabled}
cloud_init_modules: [bootcmd, write-files]
cloud_config_modules: [runcmd]
cloud_final_modules: [scripts-per-boot, scripts-user, final-message]
"""

MASKED = (
    "apt-daily-upgrade.timer",
    "apt-daily.timer",
    "console-getty.service",
    "dpkg-db-backup.timer",
    "e2scrub_all.timer",
    "e2scrub_reap.service",
    "fstrim.timer",
    "getty-static.service",
    "getty@.service",
    "networking.service",
    "serial-getty@.service",
)

# For a process that was not handed the simulator's address: nothing listens here.
NOWHERE = {
    "AWS_EC2_METADATA_SERVICE_ENDPOINT": "http://127.0.0.1:9",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
}


def prepare(root: Path) -> None:
    write(root, "/etc/cloud/cloud.cfg.d/90-test.cfg", CLOUD_INIT)
    write(root, "/etc/hosts", "127.0.0.1 localhost guest\n")
    write(root, "/etc/hostname", "guest\n")
    write(root, "/etc/resolv.conf", "")
    write(root, "/etc/machine-id", "5e1f7e575e1f7e575e1f7e575e1f7e57\n")
    # From 24.3, cloud-init is one process, which waits to be told of each stage in turn.
    is_one_process = (root / "usr/lib/systemd/system/cloud-init-main.service").exists()
    for unit in MASKED if is_one_process else (*MASKED, "cloud-init-local.service"):
        (root / "etc/systemd/system" / unit).symlink_to("/dev/null")
    set_default_environment(root, NOWHERE)


def seed(root: Path, instance_id: str, userdata: str | bytes, environment: Mapping[str, str]) -> None:
    """Only userdata is given `environment`, so the agent has to pass it on to its own units."""
    # As the masked cloud-init-local would, so that a new instance id is noticed.
    (root / "var/lib/cloud/instance").unlink(missing_ok=True)
    write(root, f"{SEED}/meta-data", f"instance-id: {instance_id}\n")
    write(root, f"{SEED}/user-data", userdata)
    drop_in = f"[Service]\nEnvironment={_assignments(environment)}\n"
    for unit in ("cloud-init", "cloud-final", "cloud-init-main"):
        write(root, f"/etc/systemd/system/{unit}.service.d/aws.conf", drop_in)


def set_default_environment(root: Path, environment: Mapping[str, str]) -> None:
    drop_in = f"[Manager]\nDefaultEnvironment={_assignments(environment)}\n"
    write(root, "/etc/systemd/system.conf.d/aws.conf", drop_in)


def _assignments(environment: Mapping[str, str]) -> str:
    return " ".join(f'"{name}={value}"' for name, value in environment.items())
