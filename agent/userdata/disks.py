"""Whether the mounts, filesystems and swap that the userdata asked for are there. cloud-init mostly only warns."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from agent.host import mount_table
from agent.userdata.cloud_config import CloudConfig, as_list
from agent.userdata.findings import Finding

DISK_MODULES = ("disk_setup", "mounts")


class Mount(NamedTuple):
    source: str
    point: str
    options: Sequence[str]  # Only those that the userdata gives.


class Disks(NamedTuple):
    """What the host shows, of the paths that the userdata names."""

    mounted: frozenset[str] = frozenset()
    in_fstab: frozenset[str] = frozenset()
    devices: frozenset[str] = frozenset()
    swap_files: frozenset[str] = frozenset()


def read_disks(config: CloudConfig, root: Path) -> Disks:
    mounted = {entry.point for entry in mount_table.mounted()}
    in_fstab = {entry.subject for entry in mount_table.parse(mount_table.read_table(root / "etc/fstab"))}
    swaps = {entry.source for entry in mount_table.parse(mount_table.read_table(Path("/proc/swaps")))}
    points = [mount.point for mount in _mounts(config)]
    devices = [path for filesystem in _filesystems(config) for path in _paths_of(filesystem)]
    swap_file = _swap_file(config)
    return Disks(
        mounted=frozenset(point for point in points if os.path.realpath(point) in mounted),
        in_fstab=frozenset(point for point in points if point in in_fstab),
        devices=frozenset(filter(os.path.exists, devices)),
        swap_files=frozenset([swap_file] if os.path.realpath(swap_file) in swaps else []),
    )


def missing_disks(config: CloudConfig, disks: Disks, *, has_swap_failed: bool) -> Iterator[Finding]:
    mounts = _mounts(config)
    filesystems = _filesystems(config)
    for mount in {mount.point: mount for mount in mounts}.values():
        if mount.point not in disks.mounted and "noauto" not in mount.options:
            yield _missing_mount(mount, filesystems, disks)
    for filesystem in filesystems:
        is_judged_by_a_mount = any(_is_made_by(mount, filesystem) for mount in mounts)
        paths = _paths_of(filesystem)
        if not is_judged_by_a_mount and paths and disks.devices.isdisjoint(paths):
            message = f"fs_setup made no filesystem on {paths[0]}, as there is no such device"
            yield Finding(message, "on Nitro, a volume is named /dev/nvme*", module="disk_setup")
    swap_file = _swap_file(config)
    if swap_file and swap_file not in disks.swap_files:
        yield Finding(f"the swap file {swap_file} is not in use", is_failure=has_swap_failed, module="mounts")


def _missing_mount(mount: Mount, filesystems: Sequence[Mapping[str, Any]], disks: Disks) -> Finding:
    """cloud-init passes over a device that this type of instance lacks, and many a userdata counts on that."""
    message = f"{mount.point} is not mounted"
    hint = f"check that {mount.source} is there, and has a filesystem"
    if "nofail" in mount.options or "nobootwait" in mount.options:
        return Finding(message, hint, is_failure=False)
    if any(_is_made_by(mount, filesystem) for filesystem in filesystems):
        return Finding(f"{message}, as fs_setup made no filesystem for it", hint, module="disk_setup")
    is_required = bool(mount.options) and mount.point in disks.in_fstab
    return Finding(message, hint, is_failure=is_required, module="mounts")


def _mounts(config: CloudConfig) -> list[Mount]:
    mounts = []
    for entry in as_list(config.get("mounts")):
        source, point, _, options = [*as_list(entry), None, None, None, None][:4]
        if isinstance(point, str) and point.startswith("/"):
            mounts.append(Mount(str(source), os.path.normpath(point), str(options).split(",") if options else ()))
    return mounts


def _filesystems(config: CloudConfig) -> list[Mapping[str, Any]]:
    return [entry for entry in as_list(config.get("fs_setup")) if isinstance(entry, dict)]


def _paths_of(filesystem: Mapping[str, Any]) -> list[str]:
    """Userdata may list each name that a volume can have, under one label, so that the label is there if any was."""
    device = str(filesystem.get("device"))
    if not device.startswith("/"):  # It is an alias, which only cloud-init can resolve.
        return []
    label = filesystem.get("label")
    return [device, f"/dev/disk/by-label/{label}"] if label else [device]


def _is_made_by(mount: Mount, filesystem: Mapping[str, Any]) -> bool:
    label = filesystem.get("label")
    if label and mount.source in (f"LABEL={label}", f"/dev/disk/by-label/{label}"):
        return True
    device = str(filesystem.get("device")).removeprefix("/dev/")
    return mount.source.removeprefix("/dev/").startswith(device)


def _swap_file(config: CloudConfig) -> str:
    swap = config.get("swap")
    if not isinstance(swap, dict) or not swap.get("size"):
        return ""
    return str(swap.get("filename", "/swap.img"))
