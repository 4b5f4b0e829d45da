"""Durations as people write them."""

from __future__ import annotations

import re

LONGEST = 366 * 86400
_NUMBER = r"([0-9]+(?:\.[0-9]+)?)"
_SPELLINGS = (
    rf"(?:{_NUMBER}d)?(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?",
    rf"p(?:{_NUMBER}d)?(?:t(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?)?",
)


def parse_duration(text: str) -> float:
    spelled = text.strip().lower()
    if re.fullmatch(_NUMBER, spelled):
        spelled += "s"
    for spelling in _SPELLINGS:
        match = re.fullmatch(spelling, spelled)
        if match and any(match.groups()):
            seconds = sum(float(n or 0) * unit for n, unit in zip(match.groups(), (86400, 3600, 60, 1)))
            if seconds > LONGEST:
                raise ValueError(f'"{text}" is more than a year')
            return seconds
    raise ValueError(f'"{text}" is not a duration: write 90, 90s, 5m, 1h30m or PT5M')


def show_duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{round(seconds, 1):g}s"
    minutes, rest = divmod(round(seconds), 60)
    parts = zip((*divmod(minutes, 60), rest), "hms")
    return "".join(f"{count}{unit}" for count, unit in parts if count)
