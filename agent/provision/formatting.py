"""Formats and stripes devices. Nothing else writes over a device, and this module does so only to a blank one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from agent.errors import AgentError, Transient
from agent.host import files
from agent.host.durable import sync_path, write_file
from agent.provision import devices
from agent.provision.devices import Content
from agent.provision.tools import Tools

# Each command ends with the start of its option for a UUID. Discarding a new disk takes long and gains nothing.
_MAKERS = {
    "ext4": ("mkfs.ext4", "-q", "-F", "-Enodiscard", "-U"),
    "xfs": ("mkfs.xfs", "-q", "-f", "-K", "-muuid="),
    "swap": ("mkswap", "-U"),
}
FILESYSTEMS = ("ext4", "xfs")
_ARRAY = "instance-store"
_ASSEMBLY_SECONDS = 30
_SECTOR = 512
_XFS_IN_PROGRESS = 126  # This is the offset of sb_inprogress in the superblock.


def content_of(tools: Tools, device: str) -> Content:
    """Probe the device. What a format of ours left when it was cut off counts as blank."""
    content = devices.probe(tools, device)
    marker = _marker(tools, device)
    if not marker.exists():
        return content

    is_debris = (
        content.description == devices.UNKNOWN_DATA or _is_in_our_array(content) or _is_unfinished_xfs(device, content)
    )
    if is_debris:
        return Content()
    if not content.is_blank:
        # The format was finished, so from now on the device may hold data.
        files.remove(marker)
    return content


def format_blank(tools: Tools, device: str, kind: str, uuid: str) -> None:
    if kind not in _MAKERS:
        hint = f"use {' or '.join(FILESYSTEMS)}, or format it in a run step"
        raise AgentError("step_failed", f"{device} is blank, and the agent cannot format it as {kind}", hint)
    *command, uuid_option = _MAKERS[kind]
    with _writing_over(tools, [device]):
        tools.change(*command, uuid_option + uuid, device)


def stripe(tools: Tools, disks: Sequence[str], *, may_create: bool) -> str:
    """Return one device for all the disks. The array that they already form is kept, as it is after a reboot."""
    if len(disks) == 1:
        return disks[0]

    contents = [devices.probe(tools, disk) for disk in disks]
    array_members = [disk for disk, content in zip(disks, contents) if _is_in_our_array(content)]
    uuids = {content.uuid for content in contents}
    if len(array_members) == len(disks) and len(uuids) == 1:
        for disk in disks:
            files.remove(_marker(tools, disk))
        return tools.patiently(lambda: _assemble(tools, disks), _ASSEMBLY_SECONDS, longest=1)

    if not may_create:
        raise AgentError("step_failed", "the instance store is not striped yet", "take out format: false")

    are_all_blank = all(content_of(tools, disk).is_blank for disk in disks)
    if are_all_blank:
        _stop_arrays_on(tools, array_members)
    with _writing_over(tools, disks):
        shape = ("--level=0", f"--raid-devices={len(disks)}", "--homehost=any", f"--name={_ARRAY}")
        tools.change("mdadm", "--create", f"/dev/md/{_ARRAY}", "--run", *shape, *disks)
    return _assemble(tools, disks)


def _assemble(tools: Tools, disks: Sequence[str]) -> str:
    """udev may be putting the array together at this very moment, or may have no rule for that."""
    if not _running_array(disks):
        for disk in disks:
            if not devices.holders(disk):
                tools.attempt("mdadm", "--incremental", disk)

    if array := _running_array(disks):
        return array
    raise Transient("step_failed", "the instance store's array does not start", "see /proc/mdstat")


def _running_array(disks: Sequence[str]) -> str | None:
    first, *others = [devices.holders(disk) for disk in disks]
    if not first or any(other != first for other in others):
        return None

    array = first[0]
    state = Path("/sys/class/block", Path(array).name, "md/array_state")
    if not state.exists() or state.read_text().strip() in ("inactive", "clear"):
        return None
    return array


def _stop_arrays_on(tools: Tools, disks: Sequence[str]) -> None:
    arrays: set[str] = set()
    for disk in disks:
        arrays.update(devices.holders(disk))
    for array in arrays:
        tools.change("mdadm", "--stop", array)


@contextlib.contextmanager
def _writing_over(tools: Tools, targets: Sequence[str]) -> Iterator[None]:
    """A marker file exists for as long as the work lasts. It tells the next attempt that the debris is ours."""
    for device in targets:
        content = content_of(tools, device)
        if not content.is_blank:
            raise not_blank(device, content.description)
        devices.refuse_if_in_use(device)

    for device in targets:
        write_file(_marker(tools, device), b"")
    try:
        yield
    except AgentError:
        # A failure that left no debris, as when the tool is not installed, leaves nothing to claim.
        for device in targets:
            if devices.probe(tools, device).is_blank:
                files.remove(_marker(tools, device))
        raise

    for device in targets:
        sync_path(Path(device))
    for device in targets:
        files.remove(_marker(tools, device))


def not_blank(device: str, description: str) -> AgentError:
    hint = "check that it is the device you mean; the agent formats only a blank one, and has left it as it was"
    return AgentError("step_failed", f"{device} holds {description}", hint)


def _marker(tools: Tools, device: str) -> Path:
    return tools.layout.state / "formatting" / devices.fingerprint(device)


def _is_in_our_array(content: Content) -> bool:
    """Tell whether the disk is a member of the array that `stripe` makes."""
    return content.type == "linux_raid_member" and content.label.rpartition(":")[2] == _ARRAY


def _is_unfinished_xfs(device: str, content: Content) -> bool:
    """mkfs.xfs writes its signature first, where mkfs.ext4 writes it last."""
    with open(device, "rb") as file:
        return content.type == "xfs" and file.read(_SECTOR)[_XFS_IN_PROGRESS] != 0
