"""Turns on swap, on a device or in a file, now and at each boot."""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path

from agent.errors import AgentError
from agent.host import files
from agent.host.durable import make_directories, staged_for
from agent.host.mount_table import Entry
from agent.provision import devices, formatting, fstab
from agent.provision.tools import Tools

MIB = 1 << 20
# A swap file leaves a twentieth of its disk free, but need not leave more than this.
MOST_SPARE_BYTES = 256 * MIB
_SPARE_DIVISOR = 20


def on_device(tools: Tools, name: str) -> bool:
    """Swap on a device, and tell whether anything changed."""
    device = devices.wait_for(tools, name)
    content = formatting.content_of(tools, device)
    if content.type != "swap":
        formatting.format_blank(tools, device, "swap", str(uuid.uuid4()))
        content = devices.probe(tools, device)

    turned_on = _turn_on(tools, device)
    source = f"UUID={content.uuid}" if content.uuid else name
    fstab_changed = fstab.put(tools, Entry(source, "none", "swap", "nofail"), name, device)
    return fstab_changed or turned_on


def in_file(tools: Tools, name: str, size: int | None, *, rebuilt: bool = False) -> bool:
    """Swap in a file, and tell whether anything changed.

    What is `rebuilt` is turned on at boot by the agent, and so not by systemd.
    """
    path = files.resolve(Path(name))
    old = files.regular_file(path)
    old_size = old.st_size if old else 0
    if old_size and devices.probe(tools, str(path)).type != "swap":
        raise AgentError("step_failed", f"{path} exists, and is not a swap file", "choose another path, or remove it")

    if size and size != old_size:
        _make(tools, path, size)
    elif not old:
        raise AgentError("step_failed", f"there is no swap file {path}", "to make one, add a size, such as size: 2G")

    with open(path, "rb") as file:
        secured = files.set_attributes(file.fileno(), (0, 0), 0o600)
    turned_on = _turn_on(tools, str(path))
    options = "noauto,nofail" if rebuilt else "nofail"
    fstab_changed = fstab.put(tools, Entry(str(path), "none", "swap", options))
    return fstab_changed or turned_on or secured


def _make(tools: Tools, path: Path, size: int) -> None:
    """The file has another name until it is whole, so that a file at the path is never half-made."""
    make_directories(path.parent)
    with staged_for(path) as staged:
        _require_space(path.parent, size)
        filesystem = fstab.holding(str(path)).type
        if filesystem == "btrfs":
            tools.change("chattr", "+C", str(staged.path))

        if _swaps_on_reserved_space(filesystem):
            os.posix_fallocate(staged.fd, 0, size)
        else:
            for _ in range(size // MIB):
                tools.deadline.check()
                staged.write(bytes(MIB))

        tools.change("mkswap", str(staged.path))
        if str(path) in fstab.active_swaps():
            tools.change("swapoff", str(path))
        staged.commit(path, 0o600)


def _require_space(directory: Path, size: int) -> None:
    disk = shutil.disk_usage(directory)
    spare = min(MOST_SPARE_BYTES, disk.total // _SPARE_DIVISOR)
    if size + spare > disk.free:
        message = f"{size // MIB} MiB of swap does not fit: {directory} has {disk.free // MIB} MiB free"
        hint = f"lower the size to leave {spare // MIB} MiB, or use a larger disk"
        raise AgentError("step_failed", message, hint)


def _swaps_on_reserved_space(filesystem: str) -> bool:
    """On other filesystems, the kernel may take space that is reserved but unwritten for holes."""
    if filesystem == "xfs":
        return _kernel_version() >= (4, 18)
    return filesystem in ("ext4", "btrfs")


def _turn_on(tools: Tools, path: str) -> bool:
    if path in fstab.active_swaps():
        return False
    tools.change("swapon", path, hint="swap needs a local disk: not tmpfs, NFS or an overlay. Look in dmesg")
    return True


def _kernel_version() -> tuple[int, ...]:
    parts = os.uname().release.replace("-", ".").split(".")
    return tuple(int(part) for part in parts[:2])
