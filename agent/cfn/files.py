"""Writes an entry of the `files` section."""

from __future__ import annotations

import base64
import binascii
import json
import os
import stat
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent.cfn import mustache
from agent.cfn.action import InitAction
from agent.cfn.downloads import Credential, fetch, url_problem
from agent.cfn.values import CONTENT, CONTEXT, MODE, TEXT, derived, is_known_text, key
from agent.errors import AgentError
from agent.host import files
from agent.host.accounts import find_owner
from agent.host.durable import Staged, make_directories, scratch_name, staged_for, sync_path
from agent.steps.action import Context, failure

_NEW_FILE_MODE = 0o666  # The umask is taken from this.
_USUAL_UMASK = 0o022


@dataclass(frozen=True)
class File(InitAction):
    local = True

    file: str = derived()
    credential: Credential | None = derived()
    content: Any = key(CONTENT, None)
    source: str = key(TEXT, "")
    encoding: str = key(TEXT, "plain")
    context: Mapping[str, Any] | None = key(CONTEXT, None)  # With these values, the text is a Mustache template.
    mode: int | None = key(MODE, None)  # This holds the file's type too: 120644 asks for a link.
    owner: str = key(TEXT, "")
    group: str = key(TEXT, "")
    authentication: str = key(TEXT, "")

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        content = given.get("content")
        source = given.get("source", "")

        if content is None and not source:
            yield "content", 'is missing: add it, or "source"'
        elif _is_link_mode(given.get("mode")):
            if not content or not isinstance(content, str):
                yield "content", "must be the link's target, as the mode starts with 120"
        elif not content and is_known_text(source):
            problem = url_problem(source)
            if problem:
                yield "source", problem

        if given.get("encoding") == "base64" and is_known_text(content) and not _is_base64(str(content)):
            yield "content", "is not base64"

    def change(self, context: Context) -> bool:
        # Links are followed up to the last name, which is replaced even if it is a link.
        written_path = Path(os.path.normpath(self.file))
        path = files.resolve(written_path.parent) / written_path.name
        try:
            owner = find_owner(f"{self.owner}:{self.group}")
        except AgentError as error:
            raise failure(error.message, "make it under users or groups, in this config or an earlier one") from None
        make_directories(path.parent)

        permissions = None if self.mode is None else stat.S_IMODE(self.mode)
        if permissions is not None and _is_link_mode(self.mode):
            return self._make_link(path, owner, permissions)
        if files.is_fixed(path):
            return self._overwrite(path, owner, permissions, context)
        return self._replace(path, owner, permissions, context)

    def _replace(self, path: Path, owner: tuple[int, int] | None, permissions: int | None, context: Context) -> bool:
        with staged_for(path) as staged:
            self._write_content(staged, context)
            is_changed = not _has_same_content(path, staged)
            if permissions is None:
                permissions = _default_permissions(path)

            # Owner and mode go on first, so that the path stays as it was if either is refused.
            files.set_attributes(staged.fd, owner, permissions, sync=False)
            if is_changed or not os.path.lexists(f"{path}.bak"):
                _back_up(path)
            staged.commit(path, permissions)
        return is_changed

    def _overwrite(self, path: Path, owner: tuple[int, int] | None, permissions: int | None, context: Context) -> bool:
        """Write to a file that no rename can replace. It can have no backup beside it either."""
        with staged_for(path, context.layout.runtime) as staged:
            self._write_content(staged, context)
            return files.install(staged, path, owner, permissions)

    def _write_content(self, staged: Staged, context: Context) -> None:
        if self.content or not self.source:
            staged.write(self._inline_content())
            return

        fetch(self.source, self.credential, staged.fd, context)
        if self.context is not None:
            template = staged.path.read_bytes().decode("utf-8", "surrogateescape")
            staged.clear()
            staged.write(mustache.render(template, self.context))

    def _inline_content(self) -> bytes:
        if not isinstance(self.content, str):
            return json.dumps(self.content).encode()
        if self.encoding == "base64":
            return base64.b64decode(self.content)
        if self.context is not None:
            return mustache.render(self.content, self.context)
        return self.content.encode()

    def _make_link(self, path: Path, owner: tuple[int, int] | None, permissions: int) -> bool:
        """The owner goes on the link, and the permissions on its target."""
        if path.is_symlink() and os.readlink(path) == self.content:
            return False
        target = files.resolve(path.parent / self.content)
        if not target.exists() or target == path:
            raise failure(f"the link's target {self.content} does not exist", "make it first: it is given the mode")

        with scratch_name(path.parent, str(path)) as scratch:
            scratch.unlink(missing_ok=True)
            os.symlink(self.content, scratch)
            try:
                if owner:
                    uid, gid = owner
                    os.chown(scratch, uid, gid, follow_symlinks=False)
                target.chmod(permissions)
                _back_up(path)
                scratch.replace(path)
            finally:
                scratch.unlink(missing_ok=True)
        sync_path(path.parent)
        return True


def _is_link_mode(mode: object) -> bool:
    return isinstance(mode, int) and stat.S_ISLNK(mode)


def _is_base64(text: str) -> bool:
    try:
        base64.b64decode(text)
    except (binascii.Error, ValueError):
        return False
    return True


def _has_same_content(path: Path, staged: Staged) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as current:
        return files.same_content(current.fileno(), staged.fd)


def _back_up(path: Path) -> None:
    """The backup is a hard link where that can be made, so that the path is never empty."""
    if not os.path.lexists(path):
        return

    backup = Path(f"{path}.bak")
    if backup.is_dir() and not backup.is_symlink():
        backup.rename(f"{backup}.{time.time_ns()}")
    backup.unlink(missing_ok=True)

    try:
        os.link(path, backup, follow_symlinks=False)
    except PermissionError:  # It is a directory, or its filesystem has no hard links.
        path.rename(backup)


def _default_permissions(path: Path) -> int:
    if path.is_file():
        return stat.S_IMODE(path.stat().st_mode)
    return _NEW_FILE_MODE & ~_umask()


def _umask() -> int:
    """os.umask() can read it only by setting it, and other threads make files too."""
    _, _, after_label = Path("/proc/self/status").read_text().partition("Umask:")
    if not after_label:
        return _USUAL_UMASK
    return int(after_label.split()[0], 8)
