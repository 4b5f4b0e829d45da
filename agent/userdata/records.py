"""Reads what cloud-init keeps on purpose: its status, the userdata, its configuration and its semaphores."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from agent.host.cloud_init import CloudInit, Stage, tail
from agent.host.identity import read_stripped
from agent.userdata.cloud_config import (
    MODULE_LISTS,
    CloudConfig,
    InvalidCloudConfig,
    as_list,
    listed_modules,
    module_name,
    modules_asked_for,
    parse_cloud_config,
)
from agent.userdata.log import LogEntry, entries_between
from agent.userdata.parts import INCLUDE, INCLUDE_ONCE, LARGEST_USERDATA, UserdataPart, split_userdata

LOG_BYTES = 4 << 20
_EMPTY: CloudConfig = MappingProxyType({})
# Unless a list of modules says otherwise. Boothooks are not a module, but run at every boot as well.
_RUN_AT_EVERY_BOOT = ("bootcmd", "scripts_per_boot", "final_message", "boothook")


class Age(Enum):
    THIS_BOOT = auto()
    EARLIER_BOOT = auto()
    LONG_AGO = auto()  # From before anything that is part of this launch.


class Semaphore(NamedTuple):
    """cloud-init writes one as a module begins, and does not run the module again while it is there."""

    module: str
    content: str  # A process id and a time, which tell one run of the module from another.
    age: Age


class Records(NamedTuple):
    stages: Sequence[Stage] = ()  # Those that began in this boot.
    has_result: bool = False
    has_final_message: bool = False  # That module comes after every script.
    datasource: str = ""
    parts: Sequence[UserdataPart] | None = None  # None if the stored userdata is gone.
    config: CloudConfig = _EMPTY  # The userdata's own, as cloud-init has rendered and merged it.
    image_config: CloudConfig = _EMPTY
    modules: Mapping[str, str] | None = None  # Those that are listed, with any frequency. None if it is not known.
    semaphores: Sequence[Semaphore] = ()  # The oldest first.
    has_handlers: bool = False
    log: Sequence[LogEntry] = ()
    began_at: float = 0  # When cloud-init first took up this instance's userdata, by the wall clock.

    @property
    def asked_for(self) -> set[str]:
        """The modules that the userdata sets to work."""
        return modules_asked_for(self.parts or (), self.config)

    def setting(self, key: str) -> Any:
        return self.config.get(key, self.image_config.get(key))

    def semaphore(self, module: str) -> Semaphore | None:
        return next((semaphore for semaphore in self.semaphores if semaphore.module == module), None)

    def runs_at_every_boot(self, module: str) -> bool:
        frequency = (self.modules or {}).get(module)
        return frequency == "always" if frequency else module in _RUN_AT_EVERY_BOOT

    def runs_in_this_boot(self, module: str) -> bool:
        if not self.stages:
            return False
        semaphore = self.semaphore(module)
        return self.runs_at_every_boot(module) or bool(semaphore and semaphore.age is Age.THIS_BOOT)

    def is_left_out(self, module: str) -> bool:
        return self.modules is not None and module not in self.modules and not self.semaphore(module)


def read_records(cloud_init: CloudInit, since: float) -> Records:
    """What happened before `since`, by the wall clock, is no part of the launch."""
    has_result = cloud_init.has_result()  # This is read first, as cloud-init writes it last.
    records = Records(cloud_init.stages(), has_result, datasource=cloud_init.datasource())
    if not cloud_init.knows_the_instance():  # Until then, the files may be those of the image's builder.
        return records
    instance = cloud_init.instance_directory
    booted_at = cloud_init.first_active_at()
    began_at = _modified_at(instance / "sem/consume_data") or booted_at
    config = _config_in(instance / "cloud-config.txt") or {}
    image_configs = [_config_in(path) for path in _image_config_files(cloud_init.root)]
    log = tail(cloud_init.root / "var/log/cloud-init.log", LOG_BYTES).decode("utf-8", "replace")
    return records._replace(
        has_final_message=(instance / "boot-finished").exists(),
        parts=_stored_parts(instance),
        config=config,
        image_config={key: value for one in image_configs for key, value in (one or {}).items()},
        modules=_modules([*image_configs, config]),
        semaphores=list(_semaphores(cloud_init, since, booted_at)),
        has_handlers=any(cloud_init.state_directory.glob("handlers/*.py")),
        log=list(entries_between(log, since=max(since, began_at), booted_at=booted_at, now=time.time())),
        began_at=began_at,
    )


def _stored_parts(instance: Path) -> list[UserdataPart] | None:
    """The processed copy has what an #include fetched, but it is not true to every byte, as the raw one is."""
    raw_path = instance / "user-data.txt"
    if not raw_path.exists():
        return None
    raw = tail(raw_path, LARGEST_USERDATA)
    parts = split_userdata(raw)
    if raw and not any(part.type in (INCLUDE, INCLUDE_ONCE) for part in parts):
        return parts
    processed = tail(instance / "user-data.txt.i", LARGEST_USERDATA)
    if not processed:  # A script has emptied both, to hide its secrets.
        return None
    return [part for part in split_userdata(processed) if part.data.strip()]


def _image_config_files(root: Path) -> list[Path]:
    """A later file overrides an earlier one."""
    return [root / "etc/cloud/cloud.cfg", *sorted(root.glob("etc/cloud/cloud.cfg.d/*.cfg"))]


def _config_in(path: Path) -> CloudConfig | None:
    """None if it is there and cannot be understood, as a template cannot."""
    try:
        return parse_cloud_config(tail(path, LARGEST_USERDATA))
    except InvalidCloudConfig:
        return None


def _modules(configs: Sequence[CloudConfig | None]) -> dict[str, str] | None:
    """Each config's lists replace those of the one before it. With a rule for merging, there is no telling."""
    lists: dict[str, object] = {}
    for config in configs:
        if config is None:
            return None
        own_lists = {key: config[key] for key in MODULE_LISTS if key in config}
        if own_lists and ("merge_how" in config or "merge_type" in config):
            return None
        lists.update(own_lists)
    if not lists:
        return None
    return listed_modules([entry for listing in lists.values() for entry in as_list(listing)])


def _semaphores(cloud_init: CloudInit, since: float, booted_at: float) -> Iterator[Semaphore]:
    paths = [*cloud_init.instance_directory.glob("sem/config_*"), *cloud_init.state_directory.glob("sem/config_*")]
    for written_at, path in sorted((_modified_at(path), path) for path in paths):
        if written_at >= booted_at:
            age = Age.THIS_BOOT
        elif written_at >= since:
            age = Age.EARLIER_BOOT
        else:
            age = Age.LONG_AGO
        module = module_name(path.name.removeprefix("config_").removesuffix(".once"))
        yield Semaphore(module, read_stripped(path), age)


def _modified_at(path: Path) -> float:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return os.stat(path).st_mtime
    return 0
