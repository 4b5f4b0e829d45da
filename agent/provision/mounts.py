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
_HOPELESS = "unknown filesystem type|helper program|bad option|incorrect mount option|only root|must be superuser"


class Wanted(NamedTuple):
    point: str
    source: str
    type: str | None = None
    options: str = ""
    format: bool = False
    optional: bool = False


def kind_of(source: str) -> str:
    if source == INSTANCE_STORE:
        return INSTANCE_STORE
    if not source.startswith("/"):
        return "share"
    return "device" if source.startswith("/dev/") and not fstab.is_within(source, "/dev/shm") else "bind"


def mount(tools: Tools, wanted: Wanted, *, rebuilt: bool = False, is_rebuilding: bool = False) -> bool:
    """Tells whether anything changed. Raises Missing if an optional source is not there.

    What is `rebuilt` is mounted at boot by the agent, and so not by systemd.
    While it `is_rebuilding`, owners and modes come from its recipe, and not from the directory that is covered.
    """
    point = str(files.resolve(Path(wanted.point)))
    kind = kind_of(wanted.source)
    is_bind = kind == "bind"
    makes_source = is_bind and not os.path.exists(wanted.source)
    is_bound_to_itself = is_bind and os.path.realpath(wanted.source) == point
    is_sealed = not (wanted.optional or is_bound_to_itself)
    if not is_sealed:
        mount_points.unseal(tools.layout, point)
    covered = None if is_rebuilding or is_bound_to_itself else mount_points.about_to_cover(point)
    changed = _mount(tools, wanted, point, rebuilt)
    if kind != "share" and not is_remote(point):
        changed |= mount_points.label(tools, point, is_new=makes_source)
        if covered and (makes_source or not is_bind):
            mount_points.inherit(point, covered)
    if covered and covered.has_files:
        tools.warn(f"the mount at {point} hides the files that were there. Mount it before anything writes to it")
    if is_sealed:
        mount_points.seal(tools, point)
    return changed


def _mount(tools: Tools, wanted: Wanted, point: str, rebuilt: bool) -> bool:
    kind = kind_of(wanted.source)
    current, line = fstab.mounted_at(point), fstab.listed(point)
    if kind == "share":
        source = name = wanted.source
        # The EFS helper mounts through a tunnel, so the kernel's table shows another source.
        tunnelled = wanted.type == "efs" and (not line or line.source == source)
        if current:
            is_ours = tunnelled or _same_share(current.source, source)
            if not (is_ours and current.type in fstab.NETWORK_TYPES):
                raise _taken(current)
        filesystem = wanted.type or "nfs"
    elif kind == "bind":
        source = name = _directory(wanted)
        if current and not os.path.samefile(source, point):
            raise _taken(current)
        filesystem = "none"
    else:
        source = _device(tools, wanted, current)
        # Keeping the UUID keeps the line true, and with it the unit that systemd has made of it.
        old_uuid = line.source[5:] if rebuilt and line and re.fullmatch("UUID=[0-9a-f-]{36}", line.source) else ""
        content = _filesystem(tools, source, wanted, old_uuid or str(uuid.uuid4()))
        name, filesystem = f"UUID={content.uuid}" if content.uuid else wanted.source, content.type
    own, paths = [option for option in wanted.options.split(",") if option], [os.path.dirname(point)]
    if kind == "bind":
        own.insert(0, "bind")
        paths.append(source)
    remote = kind == "share" or any(map(is_remote, paths))
    entry = Entry(name, point, filesystem, ",".join(dict.fromkeys([*own, *_boot_options(remote, rebuilt, own)])))
    if current:
        # The kernel's table cannot tell whether a filesystem's own options hold, but a changed line can.
        remounted = bool(_unmet(point, own) or (line != entry and wanted.options and kind != "share"))
        if remounted:
            _remount(tools, source, point, own, kind)
        return fstab.put(tools, entry) or remounted
    if line and line.source != name:  # or systemd unmounts it again, as the old line's device is not there
        fstab.put(tools, entry)
    make_directories(Path(point))
    _attach(tools, entry._replace(source=source, options=",".join(own) or "defaults"), patiently=kind == "share")
    if _unmet(point, own):  # a bind begins with its source's flags
        try:
            _remount(tools, source, point, own, kind)
        except AgentError:
            tools.attempt("umount", point)
            raise
    fstab.put(tools, entry)
    return True


def _live_options(point: str) -> list[str]:
    return current.options.split(",") if (current := fstab.mounted_at(point)) else []


def _unmet(point: str, options: list[str]) -> list[str]:
    return mount_flags.unmet(options, _live_options(point))


def _remount(tools: Tools, source: str, point: str, options: list[str], kind: str) -> None:
    asked = options
    if kind == "share":  # NFS refuses a remount with other options, but the mount point's own flags can change
        asked = ["bind", *mount_flags.among([*_live_options(point), *options])]
    tools.change("mount", "--options", ",".join(["remount", *asked]), "--source", source, "--target", point)
    if unmet := _unmet(point, options):
        hint = "see whether its source allows that; a share may have to be unmounted first"
        raise AgentError("step_failed", f"the kernel did not make {point} {','.join(unmet)}", hint)


def _boot_options(remote: bool, rebuilt: bool, own: list[str]) -> list[str]:
    if rebuilt:  # the order is for a service whose RequiresMountsFor= pulls the line in
        return ["noauto", "nofail", f"x-systemd.after={UNIT}"]
    # nofail alone would also let services start before the mount is there.
    order = [] if "x-systemd.automount" in own else [f"x-systemd.before={'remote' if remote else 'local'}-fs.target"]
    if remote:
        return ["nofail", "_netdev", *order]
    return ["nofail"] if "_netdev" in own else ["nofail", *order]


def _directory(wanted: Wanted) -> str:
    source = files.resolve(Path(wanted.source))
    if wanted.optional and not source.exists():
        raise Missing("step_failed", f"there is no directory {wanted.source}")
    make_directories(source)
    return str(source)


def _device(tools: Tools, wanted: Wanted, current: Entry | None) -> str:
    if wanted.source == INSTANCE_STORE:
        if not (disks := devices.instance_store()):
            hint = "use an instance type that has some, or give this step optional: true"
            raise (Missing if wanted.optional else AgentError)("step_failed", "there is no instance store", hint)
        if current and os.path.realpath(current.source) not in (*disks, *devices.holders(disks[0])):
            raise _taken(current)
        return formatting.stripe(tools, disks, may_create=wanted.format)
    try:
        device = devices.wait_for(tools, wanted.source, OPTIONAL_DEVICE_SECONDS if wanted.optional else float("inf"))
    except Transient as absent:
        if wanted.optional and not tools.deadline.stopped():
            raise Missing(absent.code, absent.message) from absent
        raise
    if current and os.path.realpath(current.source) != device:
        raise _taken(current)
    return device


def _filesystem(tools: Tools, device: str, wanted: Wanted, new_uuid: str) -> devices.Content:
    content = formatting.content_of(tools, device)
    if not content.what:
        if not wanted.format:
            raise AgentError("step_failed", f"{device} is blank", "to put a filesystem on it, add format: true")
        formatting.format_blank(tools, device, wanted.type or formatting.FILESYSTEMS[0], new_uuid)
        content = devices.probe(tools, device)
    if not content.is_filesystem:
        raise formatting.not_blank(device, f"{content.what}, not a filesystem")
    if wanted.type not in (None, content.type):
        raise formatting.not_blank(device, f"{content.what}, not {wanted.type}")
    return content


def _attach(tools: Tools, entry: Entry, *, patiently: bool) -> None:
    def attempt() -> None:
        where = ("--source", entry.source, "--target", entry.point)
        status, said = tools.attempt("mount", "--types", entry.type, "--options", entry.options, *where)
        if status == 0:
            return
        message = complaint("mount", status, said)
        if not patiently:
            raise AgentError("step_failed", message, "check the options, and look in dmesg")
        if re.search(_HOPELESS, said):
            hint = "check the options, and install nfs-utils, nfs-common or amazon-efs-utils in an earlier step"
            raise AgentError("step_failed", message, hint)
        raise Transient("step_failed", message, "check the server's name, and that its security group admits this host")

    if patiently and not any(os.path.exists(f"{folder}/mount.{entry.type}") for folder in ("/sbin", "/usr/sbin")):
        hint = "install its tools in an earlier step: for NFS, nfs-utils or nfs-common; for efs, amazon-efs-utils"
        raise AgentError("step_failed", f"this host has no mount.{entry.type}", hint)
    tools.patiently(attempt, longest=10)


def is_remote(path: str) -> bool:
    return fstab.holding(path).type in fstab.NETWORK_TYPES


def _same_share(one: str, other: str) -> bool:
    return one.rstrip("/") == other.rstrip("/")


def _taken(current: Entry) -> AgentError:
    hint = "choose another mount point, or unmount that in an earlier step"
    return AgentError("step_failed", f"{current.source} is already mounted at {current.point}", hint)
