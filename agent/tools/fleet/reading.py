"""Reads the boots of a window of time. All that an instance wrote is checked, as any process on it could write it.

A boot is known from its line under runs/. A failure that left no line is known from its instance's folder.
"""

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
from agent.state.boot_line import FOLDER, KEY, MOST_WARNINGS, TIME, BootLine, key_from, stamp_of
from agent.state.formats import DAMAGE
from agent.state.summary import runs_of
from agent.terminal import shorten
from agent.tools.fleet.places import Item, Place

READS_AT_ONCE = 32
BATCH_SIZE = 1000
LARGEST_LINE = 64 * 1024
LARGEST_STATUS = 8 * 1024 * 1024
LONGEST_MESSAGE = 500
MOST_LAST_LINES = 6
# The instances' folders have no date in their keys, so listing them all would cost more every day.
MOST_FOLDER_KEYS = 5000

_NOT_TEXT = ("seconds", "last_lines", "slowest", "warnings", "report_only")  # These are fields of a line.
_STATUS_KEY = re.compile(r"(?P<instance>i-\w+)/(?:(?P<phase>\w+)/)?status\.json")
_OUTPUT_IN_SUMMARY = re.compile(r"^  \| (.*)", re.MULTILINE)


@dataclass
class Reading:
    boots: list[BootLine] = field(default_factory=list)
    skipped: int = 0
    has_all_folders: bool = True


def read_window(place: Place, since: str, all_folders: bool, progress: Callable[[int], None]) -> Reading:
    reading = Reading()
    lines = place.items(FOLDER, key_from(since))
    _read_all(lines, lambda item: from_line(place, item), reading, progress)

    most_keys = None
    if not all_folders and _has_lines_before(place, since):
        most_keys = MOST_FOLDER_KEYS
    listing = place.items("i-")
    known = {(boot.instance_id, boot.phase) for boot in reading.boots}
    statuses = _statuses_without_line(itertools.islice(listing, most_keys), since, known)
    _read_all(statuses, lambda item: _unless_damaged(_parse_folder, place, item), reading, progress)
    reading.has_all_folders = _first(listing) is None

    in_window = [boot for boot in reading.boots if boot.ended_at >= since]
    reading.boots = sorted(in_window, key=lambda boot: boot.key)
    return reading


def from_line(place: Place, item: Item) -> BootLine | None:
    return _unless_damaged(_parse_line, place, item)


def _first(items: Iterator[Item]) -> Item | None:
    return next(items, None)


def _has_lines_before(place: Place, since: str) -> bool:
    """If not, the window reaches back to a time when instances wrote only folders, and all of those must be listed."""
    oldest = _first(place.items(FOLDER))
    return oldest is not None and oldest.key < key_from(since)


def _statuses_without_line(items: Iterable[Item], since: str, known: set[tuple[str, str]]) -> Iterator[Item]:
    """`known` holds the instance and the phase of each run that left a line."""
    for item in items:
        match = _STATUS_KEY.fullmatch(item.key)
        if not match or stamp_of(item.modified) < since:
            continue
        run = (match["instance"], match["phase"] or LAUNCH)
        if run not in known:
            yield item


def _unless_damaged(parse: Callable[[Place, Item], BootLine], place: Place, item: Item) -> BootLine | None:
    try:
        return parse(place, item)
    except (*DAMAGE, OverflowError, Missing):
        return None
    except AgentError as error:
        # An object that is archived, say, is skipped. A denial or an outage would hide every boot, so it is raised.
        is_about_this_object = error.code == "aws_error" and not isinstance(error, Transient)
        if is_about_this_object:
            return None
        raise


def _read_all(
    items: Iterable[Item], read: Callable[[Item], BootLine | None], reading: Reading, progress: Callable[[int], None]
) -> None:
    pool = ThreadPoolExecutor(READS_AT_ONCE)
    try:
        for batch in _batches(iter(items)):
            for boot in pool.map(read, batch):
                if boot:
                    reading.boots.append(boot)
                else:
                    reading.skipped += 1
                progress(len(reading.boots) + reading.skipped)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _batches(items: Iterator[Item]) -> Iterator[list[Item]]:
    while batch := list(itertools.islice(items, BATCH_SIZE)):
        yield batch


def _parse_line(place: Place, item: Item) -> BootLine:
    if not KEY.fullmatch(item.key) or item.size > LARGEST_LINE:
        raise ValueError("it is not a run's line")
    boot = _checked_boot(json.loads(place.read(item)))
    if boot.key != item.key:
        raise ValueError("it does not agree with its key")
    return boot


def _parse_folder(place: Place, item: Item) -> BootLine:
    """Make up a boot's line from its status.json, which is all that the first release left."""
    match = _STATUS_KEY.fullmatch(item.key)
    if not match or item.size > LARGEST_STATUS:
        raise ValueError("it is not a status")

    phase = match["phase"] or LAUNCH
    status = json.loads(place.read(item))
    run = runs_of(status)[phase]
    fields = {
        **run,
        **run["reason"],
        "ended_at": stamp_of(item.modified),
        "instance_id": match["instance"],
        "phase": phase,
        "last_lines": _output_in_summary(place, item),
    }
    return _checked_boot(fields)


def _output_in_summary(place: Place, status: Item) -> list[str]:
    summary = status._replace(key=status.key.replace("status.json", "summary.txt"))
    try:
        text = place.read(summary).decode("utf-8", "replace")
    except (Missing, FileNotFoundError):
        return []
    return _OUTPUT_IN_SUMMARY.findall(text)


def _checked_boot(data: dict[str, Any]) -> BootLine:
    """Raises one of DAMAGE unless every field has the type that it should."""
    fields = {key: value for key, value in data.items() if key in BootLine._fields and value is not None}
    boot = BootLine(**fields)
    time.strptime(boot.ended_at, TIME)  # This raises if it is not a time.
    slowest = tuple({"name": step["name"], "seconds": _checked_seconds(step["seconds"])} for step in boot.slowest)

    texts = [value for key, value in fields.items() if key not in _NOT_TEXT]
    texts.extend(boot.last_lines)
    texts.extend(boot.warnings)
    texts.extend(step["name"] for step in slowest)
    is_all_text = all(isinstance(text, str) for text in texts)
    if boot.state not in (SUCCEEDED, FAILED) or not is_all_text:
        raise ValueError("it is not a run's line")

    return boot._replace(
        message=shorten(boot.message, LONGEST_MESSAGE),
        seconds=_checked_seconds(boot.seconds),
        last_lines=tuple(boot.last_lines)[-MOST_LAST_LINES:],
        slowest=slowest,
        warnings=tuple(shorten(warning, LONGEST_MESSAGE) for warning in boot.warnings[:MOST_WARNINGS]),
        report_only=boot.report_only is True,
    )


def _checked_seconds(value: Any) -> float:
    if not 0 <= float(value) <= LONGEST:
        raise ValueError("it is not a duration")
    return float(value)
