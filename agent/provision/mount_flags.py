"""The mount options that the kernel's table shows faithfully. A filesystem's own it rewords, or leaves out."""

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
    return [option for option in options if option in (*_OPPOSITES, *_OPPOSITES.values(), *_TIMES)]


def unmet(wanted: Iterable[str], live: Iterable[str]) -> list[str]:
    """The wanted flags that do not hold now. Of two opposites the later counts, as for mount(8)."""
    words, shown = [word for option in wanted for word in _IMPLIED.get(option, (option,))], set(live)
    found = []
    for flag, opposite in _OPPOSITES.items():
        last = next((word for word in reversed(words) if word in (flag, opposite)), None)
        if last and (last == flag) != (flag in shown):
            found.append(last)
    for flag, cancelling in _TIMES.items():
        if flag in words and flag not in shown and not set(cancelling).intersection(words):
            found.append(flag)
    return found
