"""QEMU's command line, and the disks that it is given."""

from __future__ import annotations

import subprocess
from dataclasses import dataclass
from pathlib import Path

from boot.harness.cache import cached
from boot.harness.commands import host

QEMU = ("qemu-system-x86_64", "-nodefaults", "-display", "none", "-nic", "none", "-m", "1024")
KVM = ("-accel", "kvm", "-cpu", "host")
TCG = ("-accel", "tcg")
# The cloud kernel has NVMe and ext4 built in, so it needs no initrd.
# Its check of the timer panics when the host is too busy to deliver the ticks.
KERNEL_ARGUMENTS = "root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet no_timer_check mitigations=off cryptomgr.notests"


@dataclass(frozen=True)
class Disk:
    """The guest finds it under /dev/disk/by-id by its serial. QEMU fixes the model of an NVMe disk."""

    file: Path
    serial: str
    nvme: bool

    def arguments(self) -> list[str]:
        device = "nvme" if self.nvme else "virtio-blk-pci"
        # What the guest has written is safe in the host's cache when QEMU is killed.
        drive = f"file={self.file},id={self.serial},format=raw,if=none,cache=unsafe"
        return ["-drive", drive, "-device", f"{device},drive={self.serial},serial={self.serial}"]


def command(
    kernel: Path, arguments: list[str], disks: list[Disk], console: Path, relay_fd: int, asset_tag: str
) -> list[str]:
    return [
        *("setpriv", "--pdeathsig=KILL", *QEMU, *(KVM if _kvm_works(kernel) else TCG)),
        *("-kernel", str(kernel), "-append", " ".join([KERNEL_ARGUMENTS, *arguments])),
        *("-smbios", f"type=2,asset={asset_tag}"),  # Nitro shows the instance id here.
        *("-device", "virtio-rng-pci"),
        *("-chardev", f"file,id=console,path={console},append=on", "-serial", "chardev:console"),
        *("-chardev", f"socket,id=relay,fd={relay_fd}"),
        *("-device", "virtio-serial-pci", "-device", "virtserialport,chardev=relay,name=relay"),
        *(word for disk in disks for word in disk.arguments()),
    ]


def _kvm_works(kernel: Path) -> bool:
    """Under some hypervisors /dev/kvm opens and then runs nothing, so see a kernel get as far as a panic."""

    def probe(answer: Path) -> None:
        try:
            boot = ("-no-reboot", "-kernel", kernel, "-append", "panic=-1")
            if host(*QEMU, *KVM, *boot, check=False, timeout=8).returncode == 0:
                (answer / "works").touch()
        except subprocess.TimeoutExpired:
            pass

    host_boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return (cached("kvm", host_boot, probe) / "works").exists()
