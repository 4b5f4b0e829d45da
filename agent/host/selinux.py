"""Reads and sets the SELinux labels of files. Without SELinux, no file has a label."""

from __future__ import annotations

import os
from pathlib import Path

from agent.host.durable import SELINUX_LABEL

_ENFORCE = Path("/sys/fs/selinux/enforce")


def is_enabled() -> bool:
    return _ENFORCE.exists()


def is_enforcing() -> bool:
    return is_enabled() and _ENFORCE.read_text().strip() == "1"


def label_of(path: Path) -> str:
    """Return a label such as system_u:object_r:var_t:s0. A link's label is its own."""
    if not is_enabled():
        return ""
    try:
        return os.getxattr(path, SELINUX_LABEL, follow_symlinks=False).rstrip(b"\0").decode()
    except OSError:
        return ""


def type_of(path: Path) -> str:
    """Return the part of the file's label that the policy's rules speak of, such as var_t."""
    label = label_of(path)
    if not label:
        return ""
    _user, _role, kind, *_level = label.split(":")
    return kind


def set_label(path: Path, label: str) -> None:
    os.setxattr(path, SELINUX_LABEL, label.encode() + b"\0", follow_symlinks=False)
