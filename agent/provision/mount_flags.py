"""Judges the mount options that the kernel's table shows faithfully. It rewords or omits a filesystem's own."""

from __future__ import annotations

from collections.abc import Iterable

_OPPOSITES = {"ro": "rw", "nosuid": "suid", "nodev": "dev", "noexec": "exec", "nosymfollow": "symfollow"}
# A remount that names no other way of keeping times leaves these as they are, so only their presence is judged.
_TIMES = {"noatime": ("atime", "strictatime"), "nodiratime": ("diratime",)}
_IMPLIED = {
    "user": ("noexec", "nosuid", "nodev"),
    "users": ("noexec", "nosuid", "nodev"),
    "owner": ("nosuid", "nodev"),
    "group": ("nosuid", "nodev"),
}


def among(options: Iterable[str]) -> list[str]:
    """Pick out the options that are such flags."""
    flags = {*_OPPOSITES, *_OPPOSITES.values(), *_TIMES}
    return [option for option in options if option in flags]


def unmet(wanted: Iterable[str], live: Iterable[str]) -> list[str]:
    """List the wanted flags that do not hold now. Of two opposites the later counts, as for mount(8)."""
    live_flags = set(live)
    wanted_flags: list[str] = []
    for option in wanted:
        wanted_flags += _IMPLIED.get(option, [option])

    missing = []
    for flag, opposite in _OPPOSITES.items():
        mentions = [option for option in wanted_flags if option in (flag, opposite)]
        in_force = flag if flag in live_flags else opposite
        if mentions and mentions[-1] != in_force:
            missing.append(mentions[-1])

    for flag, cancelling in _TIMES.items():
        is_cancelled = any(option in wanted_flags for option in cancelling)
        if flag in wanted_flags and not is_cancelled and flag not in live_flags:
            missing.append(flag)
    return missing
