"""Reads the boots of a window. Whatever an instance wrote is checked, as any process on it could have."""

from __future__ import annotations

import itertools
import json
import re
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Callable

from agent.durations import LONGEST
from agent.errors import AgentError, Missing, Transient
from agent.promise.phases import LAUNCH
from agent.promise.record import FAILED, SUCCEEDED
from agent.state.boot_line import FOLDER, KEY, TIME, BootLine, key_from, stamp_of
from agent.state.formats import DAMAGE
from agent.state.summary import runs_of
from agent.terminal import shorten
from agent.tools.fleet.places import Item, Place

AT_ONCE, BATCH = 32, 1000
LARGEST_LINE, LARGEST_STATUS = 64 << 10, 8 << 20
MOST_FOLDER_KEYS = 5000  # folders have no date in their keys, so listing them all would cost more every day
_STATUS = re.compile(r"(i-\w+)/(?:(\w+)/)?status\.json")


@dataclass
class Reading:
    boots: list[BootLine] = field(default_factory=list)
    skipped: int = 0
    has_all_folders: bool = True


def read_window(place: Place, since: str, all_folders: bool, progress: Callable[[int], None]) -> Reading:
    reading = Reading()
    _read_all(place.items(FOLDER, key_from(since)), lambda item: from_line(place, item), reading, progress)
    # A window that reaches back to before the first line is still in the time of the folders.
    oldest = next(place.items(FOLDER), None) if not all_folders else None
    most = MOST_FOLDER_KEYS if oldest and oldest.key < key_from(since) else None
    listing = place.items("i-")
    known = {(boot.instance_id, boot.phase) for boot in reading.boots}
    statuses = (
        item
        for item in itertools.islice(listing, most)
        if (found := _STATUS.fullmatch(item.key))
        and stamp_of(item.modified) >= since
        and (found[1], found[2] or LAUNCH) not in known
    )
    _read_all(statuses, lambda item: _unless_damaged(_from_folder, place, item), reading, progress)
    reading.has_all_folders = next(listing, None) is None
    reading.boots = sorted((boot for boot in reading.boots if boot.ended_at >= since), key=lambda boot: boot.key)
    return reading


def from_line(place: Place, item: Item) -> BootLine | None:
    return _unless_damaged(_from_line, place, item)


def _unless_damaged(read: Callable[[Place, Item], BootLine], place: Place, item: Item) -> BootLine | None:
    try:
        return read(place, item)
    except (*DAMAGE, OverflowError, Missing):
        return None
    except AgentError as error:  # one that is archived, say; but a denial or an outage would hide them all
        if error.code != "aws_error" or isinstance(error, Transient):
            raise
        return None


def _read_all(
    items: Iterable[Item], read: Callable[[Item], BootLine | None], reading: Reading, progress: Callable[[int], None]
) -> None:
    pool = ThreadPoolExecutor(AT_ONCE)
    try:
        for batch in _batches(iter(items)):
            for boot in pool.map(read, batch):
                reading.boots += [boot] if boot else []
                reading.skipped += not boot
                progress(len(reading.boots) + reading.skipped)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _batches(items: Iterator[Item]) -> Iterator[list[Item]]:
    while batch := list(itertools.islice(items, BATCH)):
        yield batch


def _from_line(place: Place, item: Item) -> BootLine:
    if not KEY.fullmatch(item.key) or item.size > LARGEST_LINE:
        raise ValueError("it is not a run's line")
    if (boot := _checked(json.loads(place.read(item)))).key != item.key:
        raise ValueError("it belies its key")
    return boot


def _from_folder(place: Place, item: Item) -> BootLine:
    """As the first release left them, with no line."""
    found = _STATUS.fullmatch(item.key)
    if not found or item.size > LARGEST_STATUS:
        raise ValueError("it is not a status")
    phase = found[2] or LAUNCH
    view = runs_of(json.loads(place.read(item)))[phase]
    summary = item._replace(key=item.key.replace("status.json", "summary.txt"))
    try:
        last_lines = re.findall(r"(?m)^  \| (.*)", place.read(summary).decode("utf-8", "replace"))[-6:]
    except (Missing, FileNotFoundError):
        last_lines = []
    known = {"ended_at": stamp_of(item.modified), "instance_id": found[1], "phase": phase, "last_lines": last_lines}
    return _checked({**view, **view["reason"], **known})


def _checked(data: dict[str, Any]) -> BootLine:
    fields = {key: value for key, value in data.items() if key in BootLine._fields and value is not None}
    boot = BootLine(**fields)
    time.strptime(boot.ended_at, TIME)
    slowest = tuple({"name": step["name"], "seconds": _seconds(step["seconds"])} for step in boot.slowest)
    texts = [value for key, value in fields.items() if key not in ("seconds", "last_lines", "slowest")]
    texts += [*boot.last_lines, *(step["name"] for step in slowest)]
    if boot.state not in (SUCCEEDED, FAILED) or not all(isinstance(text, str) for text in texts):
        raise ValueError("it is not a run's line")
    boot = boot._replace(message=shorten(boot.message, 500))
    return boot._replace(seconds=_seconds(boot.seconds), last_lines=tuple(boot.last_lines)[-6:], slowest=slowest)


def _seconds(value: Any) -> float:
    if not 0 <= float(value) <= LONGEST:
        raise ValueError("it is not a duration")
    return float(value)
