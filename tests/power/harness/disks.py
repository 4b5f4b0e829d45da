"""Disks as EC2 has them.

QEMU cannot give an NVMe disk Amazon's model name, so a unit lays one over the kernel's file for it.
"""

UNITS = "/etc/systemd/system"
AS_INSTANCE_STORE = """echo 'Amazon EC2 NVMe Instance Storage  ' >/run/model
for controller in /sys/class/nvme/*; do
    if grep -q ^local $controller/serial; then mount --bind /run/model $controller/model; fi
done
"""
EARLY = """[Unit]
DefaultDependencies=no
Before=local-fs.target
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=sh -e /root/as-instance-store
"""


def disk(serial):
    return f"/dev/disk/by-id/virtio-{serial}"


def show_local_disks_as_instance_store(vm):
    """At each boot, for every disk whose serial starts with `local`."""
    vm.write("/root/as-instance-store", AS_INSTANCE_STORE)
    vm.write(f"{UNITS}/as-instance-store.service", EARLY)
    vm.write(f"{UNITS}/local-fs.target.d/models.conf", "[Unit]\nWants=as-instance-store.service\n")
