"""Lists the members of a tar or a zip. The content tells which it is."""

from __future__ import annotations

import contextlib
import decimal
import errno
import importlib
import os
import re
import stat
import struct
import sys
import tarfile
import time
import zipfile
from collections.abc import Iterator
from functools import partial
from typing import IO, Any, Callable, NamedTuple

LARGEST_HEADER = 8 << 20
LONGEST_LINK = 4095
_BLOCK = 1 << 20
_SECOND = 10**9
# By how a file starts. pzstd starts with a frame that is to be skipped.
_MODULES = {
    rb"\x1f\x8b": "gzip",
    rb"BZh": "bz2",
    rb"\xfd7zXZ|\]\x00\x00": "lzma",
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "compression.zstd"
    if sys.version_info >= (3, 14)
    else "backports.zstd",
}
# These take a later stream that they cannot read for junk after the end, and say nothing.
_STOP_IN_SILENCE = ("bz2", "lzma")
_UNSUPPORTED = {
    b"\x1f\x9d": "compress",
    b"LZIP": "lzip",
    b"\x89LZO": "lzop",
    b"\x04\x22\x4d\x18": "lz4",
    b"7z\xbc": "7-Zip",
}
_EXTENDING_HEADERS = (b"L", b"K", b"x", b"g", b"X")  # GNU's long names, and pax's records
_VOLUME_LABEL, _LISTED_DIRECTORY = b"V", b"D"  # of tar --label, and of tar --incremental
_UNIX = 3  # as a zip's "made by"


class Unreadable(Exception):
    """The fault is the archive's."""


class Member(NamedTuple):
    name: str
    kind: str  # directory, file, link, hard link or device
    mode: int
    modified: int  # in nanoseconds
    link: str
    open: Callable[[], Any]
    owner: tuple[str, int, str, int] | None = None  # a tar's user and group, each by name and by number
    sparse: bool = False
    zipped: bool = False

    def blocks(self) -> Iterator[bytes]:
        with _reading(), self.open() as source:
            while block := source.read(_BLOCK):
                yield block


def members(archive: IO[bytes]) -> Iterator[Member]:
    """From the start, each time. Read a member's blocks before asking for the next."""
    with _reading():
        archive.seek(0)
        start = archive.read(tarfile.BLOCKSIZE)
        archive.seek(0)
        # A plain tar comes first: it may start with any name, and end with a zip.
        if _is_tar_header(start):
            yield from _tar_members(archive, is_checked=False)
        elif module := next((name for magic, name in _MODULES.items() if re.match(magic, start)), None):
            with _decompressed(archive, module, start) as stream:
                yield from _tar_members(stream, is_checked=module not in _STOP_IN_SILENCE)
                while stream.read(_BLOCK):  # the compression's checksum is at its very end
                    pass
        elif zipfile.is_zipfile(archive):  # which looks at the end, so a launcher may come first
            yield from _zip_members(archive)
        elif start.strip(b"\0"):
            raise Unreadable(_what_it_is(start))


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """On damaged input the readers raise errors of a dozen types, not all of them their own."""
    try:
        yield
    except Exception as error:
        is_the_disks = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
        if is_the_disks or isinstance(error, (MemoryError, Unreadable)):
            raise
        raise Unreadable(str(error) or "it is damaged") from error


def _what_it_is(start: bytes) -> str:
    for magic, name in _UNSUPPORTED.items():
        if start.startswith(magic):
            return f"it was packed by {name}, which is not supported"
    return "it is a zip that is cut short" if start.startswith(b"PK") else "it is not an archive"


def _decompressed(archive: IO[bytes], module: str, start: bytes) -> Any:
    try:
        library = importlib.import_module(module)
    except ImportError:
        raise Unreadable(f"this Python has no module {module}") from None
    # Left to guess, it takes the zeros that may pad an xz for the start of an lzma.
    stream = library.open(archive, format=library.FORMAT_XZ) if start.startswith(b"\xfd") else library.open(archive)
    if (first := stream.read(tarfile.BLOCKSIZE)).strip(b"\0") and not _is_tar_header(first):
        raise Unreadable("it is compressed, but what it holds is not a tar")
    stream.seek(0)
    return stream


def _is_tar_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


class _Tape:
    """A stream that keeps what was last read from it. For tarfile, that is the header in hand."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.seek, self.tell = stream, stream.seek, stream.tell
        self.seekable = stream.seekable
        self.last = b""

    def read(self, size: int) -> bytes:
        self.last = self._stream.read(size)
        return self.last


class _Header(tarfile.TarInfo):
    def _proc_member(self, tar: Any) -> Any:
        """tarfile's hook for subclasses. It is called for each header, before what follows that is read."""
        if self.size < 0 or (self.type in _EXTENDING_HEADERS and self.size > LARGEST_HEADER):
            raise Unreadable(f"one of its headers claims {self.size:,} bytes")
        # tar --incremental keeps two times where tarfile looks for the first half of a long name.
        block = tar.fileobj.last
        if block[257:265] == tarfile.GNU_MAGIC and re.match(rb"[0-7]{11}\0[0-7]{11}", block[345:]):
            self.name = self.name.removeprefix(f"{block[345:356].decode()}/")
        return super()._proc_member(tar)  # type: ignore[misc]


def _tar_members(stream: IO[bytes], is_checked: bool) -> Iterator[Member]:
    """`is_checked` tells that a compression around it shows whether it is whole."""
    tape: Any = _Tape(stream)
    with tarfile.open(fileobj=tape, mode="r:", tarinfo=_Header, encoding="utf-8") as tar:
        while entry := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # or it keeps every header
            if entry.type != _VOLUME_LABEL:
                yield Member(
                    entry.pax_headers.get("GNU.sparse.name", entry.name),  # tarfile may have kept the stand-in name
                    _tar_kind(entry),
                    entry.mode,
                    _tar_time(entry),
                    entry.linkname,
                    partial(tar.extractfile, entry),
                    owner=(entry.uname, entry.uid, entry.gname, entry.gid),
                    sparse=entry.issparse(),
                )
    # tarfile takes a damaged or missing header for the end, and would unpack half in silence.
    if tape.last.strip(b"\0"):
        raise Unreadable("it is damaged or cut short")
    if not tape.last and not is_checked:
        raise Unreadable("it has no end mark, so it may have been cut short")


def _tar_kind(entry: tarfile.TarInfo) -> str:
    if entry.isdir() or entry.type == _LISTED_DIRECTORY or (entry.isreg() and entry.name.endswith("/")):
        return "directory"
    if entry.issym():
        return "link"
    if entry.islnk():
        return "hard link"
    return "file" if entry.isreg() else "device"


def _tar_time(entry: tarfile.TarInfo) -> int:
    """From the text where there is one, as a float cannot hold nanoseconds."""
    with contextlib.suppress(KeyError, ArithmeticError, ValueError):
        if len(text := entry.pax_headers["mtime"]) < 32 and "e" not in text.lower():
            return int(decimal.Decimal(text) * _SECOND)
    return int(entry.mtime) * _SECOND


def _zip_members(archive: IO[bytes]) -> Iterator[Member]:
    with zipfile.ZipFile(archive) as zipped:
        for entry in zipped.infolist():
            name = _zip_name(entry)
            if entry.flag_bits & 0x1:
                raise Unreadable(f'"{name}" needs a password')
            unix = entry.external_attr >> 16 if entry.create_system == _UNIX else 0
            kind = "directory" if name.endswith("/") else "link" if stat.S_ISLNK(unix) else "file"
            mode = unix & 0o7777 or (0o755 if kind == "directory" else 0o644)
            link = os.fsdecode(zipped.open(entry).read(LONGEST_LINK + 1)) if kind == "link" else ""
            yield Member(name, kind, mode, _zip_time(entry), link, partial(zipped.open, entry), zipped=True)


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """Old Windows tools wrote backslashes. Info-ZIP writes UTF-8 and does not say so."""
    name = entry.filename if entry.create_system == _UNIX else entry.filename.replace("\\", "/")
    with contextlib.suppress(UnicodeError):
        name = name if entry.flag_bits & 0x800 else name.encode("cp437").decode()
    return name


def _zip_time(entry: zipfile.ZipInfo) -> int:
    """The extra field "UT" has it in UTC. The zip's own has no zone, and only even seconds."""
    extra = entry.extra
    while len(extra) >= 4:
        tag, size = struct.unpack_from("<2sH", extra)
        data, extra = extra[4 : 4 + size], extra[4 + size :]
        if tag == b"UT" and len(data) >= 5 and data[0] & 1:
            is_after_2038 = entry.date_time[0] >= 2038
            return int.from_bytes(data[1:5], "little", signed=not is_after_2038) * _SECOND
    return int(time.mktime((*entry.date_time, 0, 0, -1))) * _SECOND
