"""Finds block devices by the names that EC2 gives them, and tells what is on them."""

from __future__ import annotations

import fcntl
import os
import re
import struct
import zlib
from array import array
from pathlib import Path
from typing import NamedTuple

from agent.errors import AgentError, Transient
from agent.provision.tools import Tools, complaint

_BLOCKS = Path("/sys/class/block")
_EBS_MODEL = "Amazon Elastic Block Store"
_INSTANCE_STORE_MODEL = "Amazon EC2 NVMe Instance Storage"
_NVME_ADMIN_COMMAND = 0xC0484E41
_NVME_IDENTIFY = 0x06
_NVME_IDENTITY_BYTES = 4096
_ATTACHMENT_NAME_FIELD = slice(3072, 3104)
_BLKID_FOUND_NOTHING = 2
_EDGE_BYTES = 1 << 20
_PAGE = 4096
_LONGEST_FINGERPRINT = 200
UNKNOWN_DATA = "data of an unknown kind"


class Content(NamedTuple):
    """What is on a device."""

    description: str = ""  # This is for a person to read.
    type: str = ""  # It names a filesystem, or swap, or a member of something larger.
    uuid: str = ""
    label: str = ""
    is_filesystem: bool = False

    @property
    def is_blank(self) -> bool:
        return not self.description


def wait_for(tools: Tools, name: str, seconds: float = float("inf")) -> str:
    """Return the device's real path. Raises Transient if it has not come in time."""

    def require_device() -> str:
        if device := find(name):
            return device
        raise Transient("step_failed", f"there is no device {name}", "check that the volume is attached by that name")

    return tools.patiently(require_device, seconds, longest=1)


def find(name: str) -> str | None:
    """A volume attached as /dev/sdf is /dev/xvdf under Xen, and on Nitro an NVMe device with any number."""
    if device := _block_device(name):
        return device

    attached = re.fullmatch(r"/dev/(?:sd|xvd)([a-z]+)([0-9]*)", name)
    if not attached:
        return None
    letters, partition = attached.groups()
    return _block_device(f"/dev/xvd{letters}{partition}") or _find_nvme(letters, partition)


def _block_device(path: str) -> str | None:
    if Path(path).is_block_device():
        return os.path.realpath(path)
    if os.path.exists(path):
        raise AgentError("step_failed", f"{path} is not a block device", "see the devices with lsblk")
    return None


def _find_nvme(letters: str, partition: str) -> str | None:
    for disk in _disks(_EBS_MODEL):
        try:
            attached_as = attachment_name(identify_controller(disk))
        except OSError:
            continue
        if attached_as == letters + partition:
            return disk
        partition_path = f"{disk}p{partition}"
        if attached_as == letters and os.path.exists(partition_path):
            return partition_path
    return None


def attachment_name(identity: bytes) -> str:
    """Return the `f` of sdf. EBS puts the name in the vendor's part of the controller's data, with or without /dev/."""
    name = identity[_ATTACHMENT_NAME_FIELD].decode("ascii", "replace").strip(" \0")
    return re.sub(r"^(/dev/)?(sd|xvd)", "", name)


def instance_store() -> list[str]:
    return _disks(_INSTANCE_STORE_MODEL)


def holders(device: str) -> list[str]:
    """List the arrays and mapped devices that are built on the device."""
    folder = _BLOCKS / Path(device).name
    return [f"/dev/{holder.name}" for holder in sorted(folder.glob("holders/*"))]


def fingerprint(device: str) -> str:
    """Return a file name that tells the device from others after a reboot, when its path may be another's."""
    folder = _BLOCKS / Path(device).name
    is_partition = (folder / "partition").exists()
    disk = folder.resolve().parent if is_partition else folder

    parts = [_disk_identity(disk), _attribute(folder / "partition"), _attribute(folder / "size")]
    name = re.sub(r"[^\w.-]", "_", "-".join(parts))
    return name[-_LONGEST_FINGERPRINT:]


def _disk_identity(disk: Path) -> str:
    for name in ("wwid", "serial", "device/serial"):
        if serial := _attribute(disk / name):
            return serial
    if (disk / "md").exists():
        return "md"
    return disk.name


def probe(tools: Tools, path: str) -> Content:
    """Find out what is on a device or in a file. Raises AgentError if that cannot be told."""
    # The device is read first, because blkid exits 2 both for "nothing there" and for "cannot read".
    edges = _edges(path)
    tags = _blkid_tags(tools, path)

    if kind := tags.get("TYPE"):
        is_filesystem = tags.get("USAGE") == "filesystem"
        return Content(
            description=f"a filesystem ({kind})" if is_filesystem else kind,
            type=kind,
            uuid=tags.get("UUID", ""),
            label=tags.get("LABEL", "").replace("\\", ""),
            is_filesystem=is_filesystem,
        )
    if "PTTYPE" in tags:
        return Content("a partition table")
    if looks_unwritten(edges):
        return Content()
    return Content(UNKNOWN_DATA)


def _blkid_tags(tools: Tools, path: str) -> dict[str, str]:
    blkid = tools.ask("blkid", "--probe", "--output", "export", path)
    found_nothing = blkid.status == _BLKID_FOUND_NOTHING and not blkid.stderr.strip()
    if blkid.status != 0 and not found_nothing:
        message = f"cannot tell what is on {path}: {complaint('blkid', blkid.status, blkid.stderr)}"
        raise AgentError("step_failed", message, f"look at it with: wipefs {path}")

    tags = {}
    for line in blkid.stdout.splitlines():
        key, _, value = line.partition("=")
        tags[key] = value
    return tags


def looks_unwritten(data: bytes) -> bool:
    """A new volume reads as zeros or, if it is encrypted, as noise. Whatever else is there, someone wrote."""
    for offset in range(0, len(data), _PAGE):
        page = data[offset : offset + _PAGE]
        if page.count(0) == len(page):
            continue
        is_noise = len(zlib.compress(page, 1)) >= len(page)
        if not is_noise:
            return False
    return True


def refuse_if_in_use(device: str) -> None:
    try:
        os.close(os.open(device, os.O_RDONLY | os.O_EXCL))
    except OSError as error:
        message = f"{device} cannot be had for formatting: {error.strerror}"
        raise AgentError("step_failed", message, "see what uses it with lsblk") from error


def _edges(path: str) -> bytes:
    """Read the start and the end of the device."""
    try:
        with open(path, "rb") as device:
            size = device.seek(0, os.SEEK_END)
            start = os.pread(device.fileno(), _EDGE_BYTES, 0)
            end = os.pread(device.fileno(), _EDGE_BYTES, max(0, size - _EDGE_BYTES))
    except OSError as error:
        raise AgentError("step_failed", f"cannot tell what is on {path}: {error.strerror}", "look in dmesg") from error

    edges = start + end
    if not size or len(edges) != 2 * min(size, _EDGE_BYTES):
        raise AgentError("step_failed", f"cannot tell what is on {path}: it is empty, or cannot be read")
    return edges


def _disks(model: str) -> list[str]:
    disks = []
    for folder in sorted(_BLOCKS.glob("nvme*")):
        is_whole_disk = re.fullmatch(r"nvme\d+n\d+", folder.name)
        if is_whole_disk and _attribute(folder / "device/model") == model:
            disks.append(f"/dev/{folder.name}")
    return disks


def identify_controller(disk: str) -> bytes:
    """Send NVMe's Identify Controller. The fields are those of the kernel's struct nvme_admin_cmd."""
    answer = array("B", bytes(_NVME_IDENTITY_BYTES))
    address, length = answer.buffer_info()
    command = bytearray(struct.pack("=B23xQ4xII28x", _NVME_IDENTIFY, address, length, 1))
    with open(disk, "rb", buffering=0) as device:
        fcntl.ioctl(device, _NVME_ADMIN_COMMAND, command)
    return answer.tobytes()


def _attribute(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
