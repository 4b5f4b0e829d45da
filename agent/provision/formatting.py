"""The one door to writing over a device: it opens only for a blank one."""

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

# Each ends with the start of its option for a UUID. Discarding a new disk takes long and gains nothing.
_MAKERS = {
    "ext4": ("mkfs.ext4", "-q", "-F", "-Enodiscard", "-U"),
    "xfs": ("mkfs.xfs", "-q", "-f", "-K", "-muuid="),
    "swap": ("mkswap", "-U"),
}
FILESYSTEMS = ("ext4", "xfs")
_ARRAY = "instance-store"
_XFS_IN_PROGRESS = 126  # the offset of sb_inprogress


def content_of(tools: Tools, device: str) -> Content:
    """What a format of ours left when it was cut off counts as blank."""
    content, note = devices.probe(tools, device), _note(tools, device)
    if note.exists():
        if content.what == devices.UNKNOWN_DATA or _is_ours(content) or _is_unfinished_xfs(device, content):
            return Content()
        if content.what:
            files.remove(note)  # it was finished, so from now on it may hold data
    return content


def format_blank(tools: Tools, device: str, kind: str, uuid: str) -> None:
    if kind not in _MAKERS:
        hint = f"use {' or '.join(FILESYSTEMS)}, or format it in a run step"
        raise AgentError("step_failed", f"{device} is blank, and the agent cannot format it as {kind}", hint)
    *command, uuid_option = _MAKERS[kind]
    with _writing_over(tools, [device]):
        tools.change(*command, uuid_option + uuid, device)


def stripe(tools: Tools, disks: Sequence[str], *, may_create: bool) -> str:
    """One device for all the disks. The array that they already form is kept, as it is after a reboot."""
    if len(disks) == 1:
        return disks[0]
    contents = [devices.probe(tools, disk) for disk in disks]
    if all(map(_is_ours, contents)) and len({content.uuid for content in contents}) == 1:
        for disk in disks:
            files.remove(_note(tools, disk))
        return tools.patiently(lambda: _assembled(tools, disks), 30, longest=1)
    if not may_create:
        raise AgentError("step_failed", "the instance store is not striped yet", "take out format: false")
    if all(not content_of(tools, disk).what for disk in disks):
        _stop_arrays_on(tools, [disk for disk, content in zip(disks, contents) if _is_ours(content)])
    with _writing_over(tools, disks):
        shape = ("--level=0", f"--raid-devices={len(disks)}", "--homehost=any", f"--name={_ARRAY}")
        tools.change("mdadm", "--create", f"/dev/md/{_ARRAY}", "--run", *shape, *disks)
    return _assembled(tools, disks)


def _assembled(tools: Tools, disks: Sequence[str]) -> str:
    """udev may be putting it together at this very moment, or may have no rule for that."""
    if not _running_array(disks):
        for disk in disks:
            if not devices.holders(disk):
                tools.attempt("mdadm", "--incremental", disk)
    if array := _running_array(disks):
        return array
    raise Transient("step_failed", "the instance store's array does not start", "see /proc/mdstat")


def _running_array(disks: Sequence[str]) -> str | None:
    first, *others = map(devices.holders, disks)
    if first and all(other == first for other in others):
        state = Path("/sys/class/block", Path(first[0]).name, "md/array_state")
        if state.exists() and state.read_text().strip() not in ("inactive", "clear"):
            return first[0]
    return None


def _stop_arrays_on(tools: Tools, disks: Sequence[str]) -> None:
    for array in {array for disk in disks for array in devices.holders(disk)}:
        tools.change("mdadm", "--stop", array)


@contextlib.contextmanager
def _writing_over(tools: Tools, targets: Sequence[str]) -> Iterator[None]:
    """A note on disk, for as long as the work lasts, tells the next attempt whose the debris is."""
    for device in targets:
        if what := content_of(tools, device).what:
            raise not_blank(device, what)
        devices.refuse_if_in_use(device)
    for device in targets:
        write_file(_note(tools, device), b"")
    try:
        yield
    except AgentError:
        for device in targets:  # as when the tool is not installed: with no debris, there is nothing to claim
            if not devices.probe(tools, device).what:
                files.remove(_note(tools, device))
        raise
    for device in targets:
        sync_path(Path(device))
    for device in targets:
        files.remove(_note(tools, device))


def not_blank(device: str, what: str) -> AgentError:
    hint = "check that it is the device you mean; the agent formats only a blank one, and has left it as it was"
    return AgentError("step_failed", f"{device} holds {what}", hint)


def _note(tools: Tools, device: str) -> Path:
    return tools.layout.state / "formatting" / devices.fingerprint(device)


def _is_ours(content: Content) -> bool:
    return content.type == "linux_raid_member" and content.label.rpartition(":")[2] == _ARRAY


def _is_unfinished_xfs(device: str, content: Content) -> bool:
    """mkfs.xfs writes its signature first, where mkfs.ext4 writes it last."""
    with open(device, "rb") as file:
        return content.type == "xfs" and file.read(512)[_XFS_IN_PROGRESS] != 0
