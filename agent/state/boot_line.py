"""The one line of JSON that a run leaves in S3 for `fleet`, and its key.

The day is in the key, so that a search of a short time lists few objects.
"""

from __future__ import annotations

import re
import time
from typing import Any, NamedTuple

SCHEMA = 1
FOLDER = "runs/"
TIME = "%Y-%m-%dT%H:%M:%SZ"
MOST_WARNINGS = 10
LEFT_WAITING = "is left waiting by --report-only"  # `fleet` puts a warning with these words before all else.
KEY = re.compile(rf"{FOLDER}day=(\d{{4}}-\d\d-\d\d)/(\d\d)(\d\d)(\d\d)-(i-\w+)-(\w+)-(succeeded|failed)\.json")


class BootLine(NamedTuple):
    ended_at: str
    instance_id: str
    phase: str
    state: str
    seconds: float = 0.0
    zone: str = ""
    image: str = ""
    instance_type: str = ""
    group_name: str = ""
    config: str = ""
    fingerprint: str = ""
    code: str = ""
    step: str = ""
    message: str = ""
    last_lines: tuple[str, ...] = ()
    slowest: tuple[dict[str, Any], ...] = ()  # Each entry holds a step's name and seconds.
    warnings: tuple[str, ...] = ()
    report_only: bool = False
    agent_version: str = ""

    @property
    def key(self) -> str:
        return f"{key_from(self.ended_at)}-{self.instance_id}-{self.phase}-{self.state}.json"


def key_from(stamp: str) -> str:
    """Return a prefix that sorts just before the key of every run that ended at this time or later."""
    day, _, time_of_day = stamp.partition("T")
    digits = time_of_day.removesuffix("Z").replace(":", "")
    return f"{FOLDER}day={day}/{digits}"


def stamp_of(seconds: float) -> str:
    return time.strftime(TIME, time.gmtime(seconds))
