"""Tar and zip, told apart by their content, unpacked into a staged tree."""

from __future__ import annotations

import contextlib
import grp
import importlib
import os
import pwd
import stat
import tarfile
import time
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, Callable, NamedTuple

from agent.deadline import Deadline
from agent.errors import AgentError
from agent.provision.tree import Tree, safe_parts, unsafe

DEEPEST_PATH = 200
_BLOCK = 1 << 20
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}


class Member(NamedTuple):
    name: str
    kind: str  # directory, file, link, hard link or device
    mode: int
    modified: float
    link: str
    open: Callable[[], Any]
    owner: tuple[str, int, str, int] | None = None  # a tar's user and group, each by name and by number


def extract(
    archive: IO[bytes], name: str, tree: Tree, strip: int, mode: int | None, deadline: Deadline, *, exact: bool = False
) -> None:
    """`mode` is for the files, each of which keeps its execute bits. `exact` keeps whole modes, and owners."""
    try:
        for member in _members(archive):
            deadline.check()
            parts = safe_parts(member.name)[strip:]
            if len(parts) > DEEPEST_PATH:
                raise unsafe(f"a path in {name} is more than {DEEPEST_PATH} directories deep")
            if parts:
                _add(tree, parts, member, strip, mode, deadline)
                if exact and member.kind != "hard link":
                    tree.set_attributes(parts, _owner_here(member), member.mode & 0o7777)
    except (
        tarfile.TarError,
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        RuntimeError,
        ValueError,
    ) as error:
        if isinstance(error, OSError) and error.errno:  # the disk's fault, not the archive's
            raise
        raise AgentError(
            "bad_archive",
            f"cannot unpack {name}: {error}",
            "it must be a whole zip, tar, tar.gz, tar.bz2 or tar.xz",
        ) from error
    if tree.is_empty():
        what = f"nothing is left of {name} after strip: {strip}" if strip else f"{name} is empty"
        raise AgentError("bad_archive", what, "list the archive, and check `strip`")


def _add(tree: Tree, parts: tuple[str, ...], member: Member, strip: int, mode: int | None, deadline: Deadline) -> None:
    # No setuid, and no writing for others: what the builder's umask allowed is no rule for a server.
    permissions = member.mode & 0o755
    if member.kind == "directory":
        tree.add_directory(parts, permissions)
    elif member.kind == "link":
        tree.add_link(parts, member.link)
    elif member.kind == "hard link":
        tree.add_hard_link(parts, safe_parts(member.link)[strip:])
    elif member.kind == "file":
        if mode is not None:
            permissions = mode | ((mode & 0o444) >> 2 if permissions & 0o111 else 0)
        with tree.add_file(parts, permissions | 0o400) as fd, member.open() as source:
            while block := source.read(_BLOCK):
                deadline.check()
                while block:
                    block = block[os.write(fd, block) :]
            with contextlib.suppress(OverflowError, ValueError):
                os.utime(fd, (member.modified, member.modified))
    else:
        raise unsafe(f'"{member.name}" is a device or a pipe')


def _owner_here(member: Member) -> tuple[int, int] | None:
    """As tar has it: for root alone, and by name where this host knows the name."""
    if not member.owner or os.geteuid() != 0:
        return None
    user, uid, group, gid = member.owner
    with contextlib.suppress(KeyError):
        uid = pwd.getpwnam(user).pw_uid
    with contextlib.suppress(KeyError):
        gid = grp.getgrnam(group).gr_gid
    return uid, gid


def _members(archive: IO[bytes]) -> Iterator[Member]:
    archive.seek(0)
    start = archive.read(8)
    archive.seek(0)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _zip_members(archive)
    module = next((name for magic, name in _COMPRESSIONS.items() if start.startswith(magic)), None)
    return _tar_members(archive, module)


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the end of the archive, and would unpack half in silence."""

    @classmethod
    def fromtarfile(cls, tarfile_: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(tarfile_)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError("it is damaged, cut short, or not an archive") from None


def _tar_members(archive: IO[bytes], compression: str | None) -> Iterator[Member]:
    try:
        library: Any = compression and importlib.import_module(compression)
    except ImportError:
        raise tarfile.CompressionError(f"this Python was built without {compression}") from None
    try:
        stream = library.open(archive) if library else archive
        with tarfile.open(fileobj=stream, mode="r:", tarinfo=_StrictHeader, encoding="utf-8") as tar:
            while entry := tar.next():
                kinds = {
                    "directory": entry.isdir(),
                    "file": entry.isreg(),
                    "link": entry.issym(),
                    "hard link": entry.islnk(),
                }
                kind = next((kind for kind, fits in kinds.items() if fits), "device")
                owner = (entry.uname, entry.uid, entry.gname, entry.gid)
                yield Member(
                    entry.name, kind, entry.mode, entry.mtime, entry.linkname, lambda: tar.extractfile(entry), owner
                )
        while library and stream.read(_BLOCK):  # the compression's checksum is at its very end
            pass
    except getattr(library, "LZMAError", ()) as error:
        raise tarfile.ReadError(str(error)) from error


def _zip_members(archive: IO[bytes]) -> Iterator[Member]:
    with zipfile.ZipFile(archive) as zipped:
        for entry in zipped.infolist():
            unix = entry.external_attr >> 16 if entry.create_system == 3 else 0
            # Old Windows tools wrote backslashes. Info-ZIP writes UTF-8 and does not say so.
            name = entry.filename if entry.create_system == 3 else entry.filename.replace("\\", "/")
            with contextlib.suppress(UnicodeError):
                name = name if entry.flag_bits & 0x800 else name.encode("cp437").decode()
            kind = "directory" if name.endswith("/") else "link" if stat.S_ISLNK(unix) else "file"
            mode = unix & 0o7777 or (0o755 if kind == "directory" else 0o644)
            link = os.fsdecode(zipped.open(entry).read(4097)) if kind == "link" else ""
            modified = time.mktime((*entry.date_time, 0, 0, -1))
            yield Member(name, kind, mode, modified, link, lambda entry=entry: zipped.open(entry))  # type: ignore[misc]
