"""Finds block devices by the names that EC2 gives them, and tells what is on them."""

from __future__ import annotations

import contextlib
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
_EBS, _INSTANCE_STORE = "Amazon Elastic Block Store", "Amazon EC2 NVMe Instance Storage"
_NVME_ADMIN_COMMAND, _NVME_IDENTIFY = 0xC0484E41, 0x06
_EDGE_BYTES, _PAGE = 1 << 20, 4096
UNKNOWN_DATA = "data of an unknown kind"


class Content(NamedTuple):
    """A device is blank only if `what` is empty."""

    what: str = ""  # for a person
    type: str = ""  # of a filesystem, or swap, or a member of something larger
    uuid: str = ""
    label: str = ""
    is_filesystem: bool = False


def wait_for(tools: Tools, name: str, seconds: float = float("inf")) -> str:
    """The device's real path. Raises Transient if it has not come in time."""

    def look() -> str:
        if device := find(name):
            return device
        raise Transient("step_failed", f"there is no device {name}", "check that the volume is attached by that name")

    return tools.patiently(look, seconds, longest=1)


def find(name: str) -> str | None:
    """A volume attached as /dev/sdf is /dev/xvdf under Xen, and on Nitro an NVMe device with any number."""
    attached = re.fullmatch(r"/dev/(?:sd|xvd)([a-z]+)([0-9]*)", name)
    for path in (name, *([f"/dev/xvd{attached[1]}{attached[2]}"] if attached else [])):
        if Path(path).is_block_device():
            return os.path.realpath(path)
        if os.path.exists(path):
            raise AgentError("step_failed", f"{path} is not a block device", "see the devices with lsblk")
    for disk in _disks(_EBS) if attached else ():
        with contextlib.suppress(OSError):
            given = attachment_name(_identify(disk))
            if attached and given == attached[1] + attached[2]:
                return disk
            if attached and given == attached[1] and os.path.exists(partition := f"{disk}p{attached[2]}"):
                return partition
    return None


def attachment_name(identity: bytes) -> str:
    """The `f` of sdf. EBS puts the name first in the vendor's part of the controller's data, with or without /dev/."""
    name = identity[3072:3104].decode("ascii", "replace").strip(" \0")
    return re.sub(r"^(/dev/)?(sd|xvd)", "", name)


def instance_store() -> list[str]:
    return _disks(_INSTANCE_STORE)


def holders(device: str) -> list[str]:
    """The arrays and mapped devices that are built on it."""
    return [f"/dev/{holder.name}" for holder in sorted((_BLOCKS / Path(device).name).glob("holders/*"))]


def fingerprint(device: str) -> str:
    """Tells it from other devices after a reboot, when its path may be another's."""
    folder = _BLOCKS / Path(device).name
    disk = folder.resolve().parent if (folder / "partition").exists() else folder
    serial = next(filter(None, (_attribute(disk / name) for name in ("wwid", "serial", "device/serial"))), "")
    parts = [_attribute(folder / name) for name in ("partition", "size")]
    return re.sub(r"[^\w.-]", "_", "-".join([serial or ("md" if (disk / "md").exists() else disk.name), *parts]))[-200:]


def probe(tools: Tools, path: str) -> Content:
    """Raises if it cannot tell."""
    edges = _edges(path)  # first, because blkid exits 2 both for "nothing there" and for "cannot read"
    found = tools.ask("blkid", "--probe", "--output", "export", path)
    if found.status not in (0, 2) or (found.status == 2 and found.stderr.strip()):
        message = f"cannot tell what is on {path}: {complaint('blkid', found.status, found.stderr)}"
        raise AgentError("step_failed", message, f"look at it with: wipefs {path}")
    tags = {key: value for key, _, value in (line.partition("=") for line in found.stdout.splitlines())}
    if kind := tags.get("TYPE"):
        is_filesystem = tags.get("USAGE") == "filesystem"
        what = f"a filesystem ({kind})" if is_filesystem else kind
        return Content(what, kind, tags.get("UUID", ""), tags.get("LABEL", "").replace("\\", ""), is_filesystem)
    if "PTTYPE" in tags:
        return Content("a partition table")
    return Content() if looks_unwritten(edges) else Content(UNKNOWN_DATA)


def looks_unwritten(data: bytes) -> bool:
    """A new volume reads as zeros or, if it is encrypted, as noise. Whatever else is there, someone wrote."""
    pages = (data[at : at + _PAGE] for at in range(0, len(data), _PAGE))
    return all(page.count(0) == len(page) or len(zlib.compress(page, 1)) >= len(page) for page in pages)


def refuse_if_in_use(device: str) -> None:
    try:
        os.close(os.open(device, os.O_RDONLY | os.O_EXCL))
    except OSError as error:
        message = f"{device} cannot be had for formatting: {error.strerror}"
        raise AgentError("step_failed", message, "see what uses it with lsblk") from error


def _edges(path: str) -> bytes:
    try:
        with open(path, "rb") as device:
            size = device.seek(0, os.SEEK_END)
            edges = b"".join(os.pread(device.fileno(), _EDGE_BYTES, at) for at in (0, max(0, size - _EDGE_BYTES)))
    except OSError as error:
        raise AgentError("step_failed", f"cannot tell what is on {path}: {error.strerror}", "look in dmesg") from error
    if len(edges) != 2 * min(size, _EDGE_BYTES) or not size:
        raise AgentError("step_failed", f"cannot tell what is on {path}: it is empty, or cannot be read")
    return edges


def _disks(model: str) -> list[str]:
    disks = (disk for disk in sorted(_BLOCKS.glob("nvme*")) if re.fullmatch(r"nvme\d+n\d+", disk.name))
    return [f"/dev/{disk.name}" for disk in disks if _attribute(disk / "device/model") == model]


def _identify(disk: str) -> bytes:
    """NVMe's Identify Controller. The fields are those of the kernel's struct nvme_admin_cmd."""
    answer = array("B", bytes(4096))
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
