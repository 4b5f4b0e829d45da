"""Mounts a device, the instance store, a share or a directory, now and at each boot."""

from __future__ import annotations

import os
import re
import uuid
from pathlib import Path
from typing import NamedTuple

from agent.errors import AgentError, Missing, Transient
from agent.host import files
from agent.host.durable import make_directories
from agent.host.mount_table import Entry
from agent.provision import devices, formatting, fstab, mount_flags, mount_points
from agent.provision.tools import Tools, complaint

INSTANCE_STORE = "instance-store"
UNIT = "bootstrap-agent-storage.service"
OPTIONAL_DEVICE_SECONDS = 10
# When mount prints one of these, another attempt will not help.
_HOPELESS = "unknown filesystem type|helper program|bad option|incorrect mount option|only root|must be superuser"


class Wanted(NamedTuple):
    point: str
    source: str
    type: str | None = None
    options: str = ""
    format: bool = False
    optional: bool = False


class _Source(NamedTuple):
    """A source that is ready to be mounted."""

    path: str  # mount(8) is given this.
    fstab_name: str  # It stays true after a reboot, as a device's path may not.
    filesystem: str


def kind_of(source: str) -> str:
    """Return "instance-store", "share", "device" or "bind"."""
    if source == INSTANCE_STORE:
        return INSTANCE_STORE
    if not source.startswith("/"):
        return "share"
    if source.startswith("/dev/") and not fstab.is_within(source, "/dev/shm"):
        return "device"
    return "bind"


def mount(tools: Tools, wanted: Wanted, *, rebuilt: bool = False, is_rebuilding: bool = False) -> bool:
    """Mount it, and tell whether anything changed. Raises Missing if an optional source is not there.

    What is `rebuilt` is mounted at boot by the agent, and so not by systemd.
    While the agent `is_rebuilding`, owners and modes come from its recipe, and not from the directory that is covered.
    """
    point = str(files.resolve(Path(wanted.point)))
    kind = kind_of(wanted.source)
    is_bind = kind == "bind"
    makes_source = is_bind and not os.path.exists(wanted.source)
    is_bound_to_itself = is_bind and os.path.realpath(wanted.source) == point
    is_sealed = not (wanted.optional or is_bound_to_itself)

    if not is_sealed:
        mount_points.unseal(tools.layout, point)
    covered = None
    if not is_rebuilding and not is_bound_to_itself:
        covered = mount_points.about_to_cover(point)

    changed = _mount_and_list(tools, wanted, point, rebuilt)

    if kind != "share" and not is_remote(point):
        changed |= mount_points.label(tools, point, is_new=makes_source)
        if covered and (makes_source or not is_bind):
            mount_points.inherit(point, covered)
    if covered and covered.has_files:
        tools.warn(f"the mount at {point} hides the files that were there. Mount it before anything writes to it")
    if is_sealed:
        mount_points.seal(tools, point)
    return changed


def _mount_and_list(tools: Tools, wanted: Wanted, point: str, rebuilt: bool) -> bool:
    """Bring the kernel's table and /etc/fstab into line with what is wanted."""
    kind = kind_of(wanted.source)
    current = fstab.mounted_at(point)
    old_entry = fstab.listed(point)

    options = [option for option in wanted.options.split(",") if option]
    if kind == "share":
        source = _share_source(wanted, current, old_entry)
    elif kind == "bind":
        source = _bind_source(wanted, point, current)
        options.insert(0, "bind")
    else:
        source = _device_source(tools, wanted, current, old_entry, rebuilt)

    boot_options = _boot_options(options, needs_network=_needs_network(kind, source, point), rebuilt=rebuilt)
    without_repeats = dict.fromkeys([*options, *boot_options])
    entry = Entry(source.fstab_name, point, source.filesystem, ",".join(without_repeats))

    if current:
        # The kernel's table cannot tell whether a filesystem's own options hold, but a changed line can.
        has_new_options = bool(wanted.options) and old_entry != entry and kind != "share"
        needs_remount = has_new_options or bool(_unmet(point, options))
        if needs_remount:
            _remount(tools, source.path, point, options, kind)
        fstab_changed = fstab.put(tools, entry)
        return fstab_changed or needs_remount

    if old_entry and old_entry.source != entry.source:
        # Otherwise systemd unmounts it again, as the old line's device is not there.
        fstab.put(tools, entry)
    _mount_anew(tools, source, point, options, kind)
    fstab.put(tools, entry)
    return True


def _share_source(wanted: Wanted, current: Entry | None, old_entry: Entry | None) -> _Source:
    if current:
        # The EFS helper mounts through a tunnel, so the kernel's table shows another source.
        fstab_agrees = not old_entry or old_entry.source == wanted.source
        is_tunnelled = wanted.type == "efs" and fstab_agrees
        is_ours = is_tunnelled or _same_share(current.source, wanted.source)
        if not is_ours or current.type not in fstab.NETWORK_TYPES:
            raise _taken(current)
    return _Source(wanted.source, wanted.source, wanted.type or "nfs")


def _bind_source(wanted: Wanted, point: str, current: Entry | None) -> _Source:
    directory = files.resolve(Path(wanted.source))
    if wanted.optional and not directory.exists():
        raise Missing("step_failed", f"there is no directory {wanted.source}")
    make_directories(directory)

    if current and not os.path.samefile(directory, point):
        raise _taken(current)
    return _Source(str(directory), str(directory), "none")


def _device_source(
    tools: Tools, wanted: Wanted, current: Entry | None, old_entry: Entry | None, rebuilt: bool
) -> _Source:
    if wanted.source == INSTANCE_STORE:
        device = _instance_store_device(tools, wanted, current)
    else:
        device = _attached_device(tools, wanted, current)

    new_uuid = str(uuid.uuid4())
    if rebuilt and old_entry and re.fullmatch("UUID=[0-9a-f-]{36}", old_entry.source):
        # Keeping the UUID keeps the line true, and with it the unit that systemd has made of it.
        new_uuid = old_entry.source.removeprefix("UUID=")

    content = _ensure_filesystem(tools, device, wanted, new_uuid)
    fstab_name = f"UUID={content.uuid}" if content.uuid else wanted.source
    return _Source(device, fstab_name, content.type)


def _instance_store_device(tools: Tools, wanted: Wanted, current: Entry | None) -> str:
    disks = devices.instance_store()
    if not disks:
        error_type = Missing if wanted.optional else AgentError
        hint = "use an instance type that has some, or give this step optional: true"
        raise error_type("step_failed", "there is no instance store", hint)

    if current:
        store_devices = [*disks, *devices.holders(disks[0])]
        if os.path.realpath(current.source) not in store_devices:
            raise _taken(current)
    return formatting.stripe(tools, disks, may_create=wanted.format)


def _attached_device(tools: Tools, wanted: Wanted, current: Entry | None) -> str:
    seconds = OPTIONAL_DEVICE_SECONDS if wanted.optional else float("inf")
    try:
        device = devices.wait_for(tools, wanted.source, seconds)
    except Transient as absent:
        if wanted.optional and not tools.deadline.stopped():
            raise Missing(absent.code, absent.message) from absent
        raise

    if current and os.path.realpath(current.source) != device:
        raise _taken(current)
    return device


def _ensure_filesystem(tools: Tools, device: str, wanted: Wanted, new_uuid: str) -> devices.Content:
    content = formatting.content_of(tools, device)
    if content.is_blank:
        if not wanted.format:
            raise AgentError("step_failed", f"{device} is blank", "to put a filesystem on it, add format: true")
        formatting.format_blank(tools, device, wanted.type or formatting.FILESYSTEMS[0], new_uuid)
        content = devices.probe(tools, device)

    if not content.is_filesystem:
        raise formatting.not_blank(device, f"{content.description}, not a filesystem")
    if wanted.type not in (None, content.type):
        raise formatting.not_blank(device, f"{content.description}, not {wanted.type}")
    return content


def _needs_network(kind: str, source: _Source, point: str) -> bool:
    if kind == "share" or is_remote(os.path.dirname(point)):
        return True
    return kind == "bind" and is_remote(source.path)


def _boot_options(options: list[str], *, needs_network: bool, rebuilt: bool) -> list[str]:
    """Return the options that the line in /etc/fstab gets besides the user's."""
    if rebuilt:
        # The order is for a service whose RequiresMountsFor= pulls the line in.
        return ["noauto", "nofail", f"x-systemd.after={UNIT}"]
    if "_netdev" in options and not needs_network:
        return ["nofail"]

    boot_options = ["nofail"]
    if needs_network:
        boot_options.append("_netdev")
    if "x-systemd.automount" not in options:
        # nofail alone would also let services start before the mount is there.
        target = "remote-fs.target" if needs_network else "local-fs.target"
        boot_options.append(f"x-systemd.before={target}")
    return boot_options


def _mount_anew(tools: Tools, source: _Source, point: str, options: list[str], kind: str) -> None:
    make_directories(Path(point))
    entry = Entry(source.path, point, source.filesystem, ",".join(options) or "defaults")
    _run_mount(tools, entry, is_share=kind == "share")

    # A bind begins with its source's flags, and gets its own only by a remount.
    if _unmet(point, options):
        try:
            _remount(tools, source.path, point, options, kind)
        except AgentError:
            tools.attempt("umount", point)
            raise


def _run_mount(tools: Tools, entry: Entry, *, is_share: bool) -> None:
    """Only a share is tried again, as its server may not be reachable yet."""
    if is_share and not _has_mount_helper(entry.type):
        hint = "install its tools in an earlier step: for NFS, nfs-utils or nfs-common; for efs, amazon-efs-utils"
        raise AgentError("step_failed", f"this host has no mount.{entry.type}", hint)

    def attempt() -> None:
        where = ("--source", entry.source, "--target", entry.point)
        status, output = tools.attempt("mount", "--types", entry.type, "--options", entry.options, *where)
        if status == 0:
            return

        message = complaint("mount", status, output)
        if not is_share:
            raise AgentError("step_failed", message, "check the options, and look in dmesg")
        if re.search(_HOPELESS, output):
            hint = "check the options, and install nfs-utils, nfs-common or amazon-efs-utils in an earlier step"
            raise AgentError("step_failed", message, hint)
        raise Transient("step_failed", message, "check the server's name, and that its security group admits this host")

    tools.patiently(attempt, longest=10)


def _has_mount_helper(filesystem: str) -> bool:
    return any(os.path.exists(f"{folder}/mount.{filesystem}") for folder in ("/sbin", "/usr/sbin"))


def _remount(tools: Tools, source: str, point: str, options: list[str], kind: str) -> None:
    asked = options
    if kind == "share":
        # NFS refuses a remount with other options, but the mount point's own flags can change.
        flags = mount_flags.among([*_live_options(point), *options])
        asked = ["bind", *flags]
    tools.change("mount", "--options", ",".join(["remount", *asked]), "--source", source, "--target", point)

    if unmet := _unmet(point, options):
        hint = "see whether its source allows that; a share may have to be unmounted first"
        raise AgentError("step_failed", f"the kernel did not make {point} {','.join(unmet)}", hint)


def _live_options(point: str) -> list[str]:
    current = fstab.mounted_at(point)
    return current.options.split(",") if current else []


def _unmet(point: str, options: list[str]) -> list[str]:
    return mount_flags.unmet(options, _live_options(point))


def is_remote(path: str) -> bool:
    return fstab.holding(path).type in fstab.NETWORK_TYPES


def _same_share(first: str, second: str) -> bool:
    return first.rstrip("/") == second.rstrip("/")


def _taken(current: Entry) -> AgentError:
    hint = "choose another mount point, or unmount that in an earlier step"
    return AgentError("step_failed", f"{current.source} is already mounted at {current.point}", hint)
