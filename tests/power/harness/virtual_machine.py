"""A guest under QEMU, with no network card.

The simulated AWS stays on the host, so that what it heard survives a power cut. A relay in the guest
offers it on the guest's loopback, over a serial port.
"""

from __future__ import annotations

import socket
import subprocess
import threading
import uuid
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from boot.harness import settings
from boot.harness.commands import Result, host
from boot.harness.guest import RUN_THE_AGENT, Guest

from . import qemu
from .link import Link

# It starts before every ordinary unit and is never stopped, as AWS is there all through a boot.
RELAY_UNIT = r"""[Unit]
DefaultDependencies=no
Requires=dev-virtio\x2dports-relay.device
After=dev-virtio\x2dports-relay.device
Before=sysinit.target

[Service]
Type=notify
ExecStart=/usr/bin/python3 /opt/relay/relay.py {ports}
OOMScoreAdjust=-1000
TimeoutStartSec=infinity
"""

SELINUX_FILE_CONTEXTS = "/etc/selinux/default/contexts/files/file_contexts"

DIAGNOSE = "journalctl -n 150 -o short-monotonic; tail -n 40 /var/log/bootstrap-agent/* /var/log/*output.log"


class VirtualMachine(Guest):
    patience = 600  # Without KVM, a boot takes a minute on an idle host.

    def __init__(self, root: Path, scratch: Path, environment: Mapping[str, str], instance_id: str) -> None:
        super().__init__(root, scratch / "console", environment)
        self._scratch = scratch
        self._kernel_arguments: list[str] = []
        self._instance_id = instance_id
        self._disks = [qemu.Disk(scratch / "root.img", "root", nvme=True)]
        self._ports = {urlsplit(url).port for url in environment.values() if url.startswith("http://")}
        self._qemu: subprocess.Popen[bytes] | None = None
        self._results: dict[str, list] = {}

    @property
    def is_on(self) -> bool:
        return self._qemu is not None and self._qemu.poll() is None

    def add_disk(self, serial: str, megabytes: int = 512, nvme: bool = True) -> None:
        """A blank disk, from the next power-on."""
        disk = qemu.Disk(self._scratch / f"{serial}.img", serial, nvme)
        host("truncate", f"--size={megabytes}M", disk.file)
        self._disks.append(disk)

    def boot(self, userdata: str | bytes = RUN_THE_AGENT, *, selinux: bool = False) -> None:
        """Makes the root disk from the image as it is now, and powers on. With `selinux`, the policy is enforced."""
        settings.seed(self.root, self._instance_id, userdata, self.environment)
        self._install_relay()
        # On a busy host, udev takes longer than systemd's 90 s to find the devices.
        patience = "[Manager]\nDefaultDeviceTimeoutSec=600\nDefaultTimeoutStartSec=600\n"
        self.write("/etc/systemd/system.conf.d/slow.conf", patience)
        if selinux:
            self._kernel_arguments = ["security=selinux", "enforcing=1"]
            in_image = ("unshare", "--mount", "--pid", "--fork", "--mount-proc", f"--root={self.root}")
            host(*in_image, "setfiles", "-F", "-e", "/proc", SELINUX_FILE_CONTEXTS, "/")
        host("mke2fs", "-q", "-t", "ext4", "-d", self.root, self._disks[0].file, "2G")
        self.power_on()

    def power_on(self) -> None:
        assert not self.is_on
        following = self.boots + 1
        kernel = next(self.root.glob("boot/vmlinuz-*"))
        ours, theirs = socket.socketpair()
        with theirs:
            command = qemu.command(
                kernel, self._kernel_arguments, self._disks, self._console, theirs.fileno(), self._instance_id
            )
            self._qemu = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        with ours:  # The two files keep it open.
            self._link = Link(ours.makefile("rb"), ours.makefile("wb"))
        threading.Thread(target=self._serve, args=(self._link,), daemon=True).start()
        self.wait_until(lambda: self.boots >= following or not self.is_on, "the guest to boot")
        assert self.is_on, "QEMU ended"

    def cut_power(self) -> None:
        """What the guest's kernel has not written to its disks is lost."""
        if self._qemu:
            self._qemu.kill()
            self._qemu.wait()

    def reboot(self) -> None:
        following = self.boots + 1
        self._link.send("run", id="", argv=["systemctl", "reboot"])
        self.wait_for_boot(following)

    def diagnostics(self) -> str:
        logs = self.run(DIAGNOSE, check=False).stdout if self.is_on and self.boots else ""
        return f"--- console\n{self.console()[-6000:]}\n--- logs\n{logs}"

    def _install_relay(self) -> None:
        for name in ("link.py", "relay.py"):
            self.write(f"/opt/relay/{name}", Path(__file__).with_name(name).read_text())
        ports = " ".join(str(port) for port in self._ports)
        self.write("/etc/systemd/system/relay.service", RELAY_UNIT.format(ports=ports))
        self.write("/etc/systemd/system/sysinit.target.d/relay.conf", "[Unit]\nWants=relay.service\n")

    def _serve(self, link: Link) -> None:
        for message in link.messages():
            if message["kind"] == "booted":
                self.boots += 1
            elif message["kind"] == "result":
                self._results[message["id"]] = message["result"]
            elif message["port"] in self._ports:
                try:
                    link.carry(message["id"], socket.create_connection(("127.0.0.1", message["port"])))
                except ConnectionError:
                    link.send("data", id=message["id"], data="")

    def _execute(self, argv: list[str]) -> Result[str]:
        assert self.is_on, "the guest is off"
        identifier = uuid.uuid4().hex
        boot = self.boots
        self._link.send("run", id=identifier, argv=argv)
        self.wait_until(lambda: identifier in self._results or self.boots != boot or not self.is_on, argv[-1])
        return Result(argv, *self._results.pop(identifier, (255, "", "the guest went down")))
