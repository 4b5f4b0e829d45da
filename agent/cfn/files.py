"""The `files` section."""

from __future__ import annotations

import base64
import binascii
import html
import json
import os
import stat
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent.cfn.action import InitAction
from agent.cfn.downloads import Credential, fetch, url_problem
from agent.cfn.values import CONTENT, CONTEXT, MODE, TEXT, Unknown, given, key
from agent.errors import AgentError
from agent.host import files
from agent.host.accounts import find_owner
from agent.host.durable import Staged, make_directories, scratch_name, staged_for, sync_path
from agent.steps.action import Context, failure

_START = "\0\n"


@dataclass(frozen=True)
class File(InitAction):
    local = True

    file: str = given()
    credential: Credential | None = given()
    content: Any = key(CONTENT, None)
    source: str = key(TEXT, "")
    encoding: str = key(TEXT, "plain")
    context: Mapping[str, Any] | None = key(CONTEXT, None)
    mode: int | None = key(MODE, None)
    owner: str = key(TEXT, "")
    group: str = key(TEXT, "")
    authentication: str = key(TEXT, "")

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        content, source, encoding, mode = map(given.get, ("content", "source", "encoding", "mode"))
        if content is None and not source:
            yield "content", 'is missing: add it, or "source"'
        elif isinstance(mode, int) and stat.S_ISLNK(mode):
            if not (content and isinstance(content, str)):
                yield "content", "must be the link's target, as the mode starts with 120"
        elif not content and source and not isinstance(source, Unknown) and url_problem(source):
            yield "source", url_problem(source)
        if encoding == "base64" and isinstance(content, str) and not isinstance(content, Unknown):
            try:
                base64.b64decode(content)
            except (binascii.Error, ValueError):
                yield "content", "is not base64"

    def change(self, context: Context) -> bool:
        whole = Path(os.path.normpath(self.file))
        path = files.resolve(whole.parent) / whole.name
        try:
            owner = find_owner(f"{self.owner}:{self.group}")
        except AgentError as error:
            raise failure(error.message, "make it under users or groups, in this config or an earlier one") from None
        make_directories(path.parent)
        if self.mode is not None and stat.S_ISLNK(self.mode):
            return self._link(path, stat.S_IMODE(self.mode), owner)
        if files.is_fixed(path):  # so it can have no backup beside it either
            with staged_for(path, context.layout.runtime) as staged:
                self._fill(staged, context)
                return files.install(staged, path, owner, None if self.mode is None else stat.S_IMODE(self.mode))
        with staged_for(path) as staged:
            self._fill(staged, context)
            changed = not _holds(path, staged)
            mode = self.mode
            if mode is None:
                mode = path.stat().st_mode if path.is_file() else 0o666 & ~_umask()
            # Owner and mode go on first, so that a refusal of either leaves the path as it was.
            files.set_attributes(staged.fd, owner, stat.S_IMODE(mode), sync=False)
            if changed or not os.path.lexists(f"{path}.bak"):
                _back_up(path)
            staged.commit(path, stat.S_IMODE(mode))
        return changed

    def _fill(self, staged: Staged, context: Context) -> None:
        if self.source and not self.content:
            fetch(self.source, self.credential, staged.fd, context)
            if self.context is not None:
                text = staged.path.read_bytes().decode("utf-8", "surrogateescape")
                staged.clear()
                staged.write(_rendered(text, self.context))
        elif not isinstance(self.content, str):
            staged.write(json.dumps(self.content).encode())
        elif self.encoding == "base64":
            staged.write(base64.b64decode(self.content))
        else:
            staged.write(self.content.encode() if self.context is None else _rendered(self.content, self.context))

    def _link(self, path: Path, mode: int, owner: tuple[int, int] | None) -> bool:
        if path.is_symlink() and os.readlink(path) == self.content:
            return False
        target = files.resolve(path.parent / self.content)
        if not target.exists() or target == path:
            raise failure(f"the link's target {self.content} does not exist", "make it first: it is given the mode")
        with scratch_name(path.parent, str(path)) as scratch:
            scratch.unlink(missing_ok=True)
            os.symlink(self.content, scratch)
            try:
                os.chown(scratch, *(owner or (-1, -1)), follow_symlinks=False)
                target.chmod(mode)
                _back_up(path)
                scratch.replace(path)
            finally:
                scratch.unlink(missing_ok=True)
        sync_path(path.parent)
        return True


def _holds(path: Path, staged: Staged) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as current:
        return files.same_content(current.fileno(), staged.fd)


def _back_up(path: Path) -> None:
    """By a second name where that can be done, so that the path is never empty."""
    if not os.path.lexists(path):
        return
    backup = Path(f"{path}.bak")
    if backup.is_dir() and not backup.is_symlink():
        backup.rename(f"{backup}.{time.time_ns()}")
    backup.unlink(missing_ok=True)
    try:
        os.link(path, backup, follow_symlinks=False)
    except PermissionError:  # a directory, or a filesystem without hard links
        path.rename(backup)


def _umask() -> int:
    """Read, not set and put back: other threads make files too."""
    status = Path("/proc/self/status").read_text().partition("Umask:")[2]
    return int(status.split()[0], 8) if status else 0o022


def _rendered(template: str, context: Mapping[str, Any]) -> bytes:
    import pystache

    def escape(text: str) -> str:
        return html.escape(text, quote=False).replace('"', "&quot;")

    try:
        # With no partials of its own, it would look for them on the disk.
        text: str = pystache.Renderer(escape=escape, partials={}).render(_START + template, context)
        if not text.startswith(_START):  # pystache drops all that comes before such a section, and says nothing
            raise ValueError("a section is not closed")
    except (pystache.parser.ParsingError, IndexError, ValueError, RecursionError) as error:
        raise failure(f"it is not a valid Mustache template: {error}", 'mend it, or leave out "context"') from None
    return text.removeprefix(_START).encode("utf-8", "surrogateescape")
