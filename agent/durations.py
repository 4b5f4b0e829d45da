"""Reads and shows durations as people write them."""

from __future__ import annotations

import re

MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR
LONGEST = 366 * DAY

_NUMBER = r"([0-9]+(?:\.[0-9]+)?)"
# Both patterns have a group for each of these units, in this order.
_UNITS = (DAY, HOUR, MINUTE, 1)
_SHORT_FORM = rf"(?:{_NUMBER}d)?(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?"
_ISO_8601_FORM = rf"p(?:{_NUMBER}d)?(?:t(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?)?"
_ROUNDS_TO_A_MINUTE = 59.95


def parse_duration(text: str) -> float:
    """Return the seconds, or raise ValueError."""
    spelled = text.strip().lower()
    if re.fullmatch(_NUMBER, spelled):
        spelled += "s"

    match = re.fullmatch(_SHORT_FORM, spelled) or re.fullmatch(_ISO_8601_FORM, spelled)
    if not match or not any(match.groups()):
        raise ValueError(f'"{text}" is not a duration: write 90, 90s, 5m, 1h30m or PT5M')

    counts = match.groups(default="0")
    seconds = sum(float(count) * unit for count, unit in zip(counts, _UNITS))
    if seconds > LONGEST:
        raise ValueError(f'"{text}" is more than a year')
    return seconds


def show_duration(seconds: float) -> str:
    if seconds < _ROUNDS_TO_A_MINUTE:
        return f"{round(seconds, 1):g}s"

    hours, rest = divmod(round(seconds), HOUR)
    minutes, rest = divmod(rest, MINUTE)
    counts = {"h": hours, "m": minutes, "s": rest}
    return "".join(f"{count}{unit}" for unit, count in counts.items() if count)
