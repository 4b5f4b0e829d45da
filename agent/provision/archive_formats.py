"""Lists the members of a tar or a zip. The content tells which it is."""

from __future__ import annotations

import contextlib
import decimal
import errno
import importlib
import io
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

from agent.deadline import Deadline
from agent.errors import Stopped

LARGEST_HEADER = 8 << 20
_ALL_HEADERS_OF_A_MEMBER = 2 * LARGEST_HEADER
LONGEST_LINK = 4095
_BLOCK = 1 << 20
_BUFFER = 1 << 17
_SECOND = 10**9
_ZSTD_MODULE = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
# The module that decompresses a file, by how the file starts. pzstd starts with a frame that is to be skipped.
_MODULES = {
    rb"\x1f\x8b": "isal.igzip",
    rb"BZh": "bz2",
    rb"\xfd7zXZ|\]\x00\x00": "lzma",
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _ZSTD_MODULE,
}
# These modules take a later stream that they cannot read for junk after the end, and say nothing.
_STOP_IN_SILENCE = ("bz2", "lzma")
_UNSUPPORTED = {
    b"\x1f\x9d": "compress",
    b"LZIP": "lzip",
    b"\x89LZO": "lzop",
    b"\x04\x22\x4d\x18": "lz4",
    b"7z\xbc": "7-Zip",
}

_EXTENDING_HEADERS = (b"L", b"K", b"x", b"g", b"X")  # These hold GNU's long names and pax's records.
_VOLUME_LABEL = b"V"  # tar --label writes this type of member.
_LISTED_DIRECTORY = b"D"  # tar --incremental writes this type of member.
_TAR_MAGIC_FIELD = slice(257, 265)
_TAR_PREFIX_OFFSET = 345
_INCREMENTAL_TIMES = re.compile(rb"([0-7]{11})\0[0-7]{11}")
_LONGEST_PAX_TIME = 31

_ZIP_MADE_ON_UNIX = 3
_ZIP_ENCRYPTED_FLAG = 0x1
_ZIP_UTF8_FLAG = 0x800
_ZIP_EXTRA_HEADER = struct.Struct("<2sH")  # Each extra field starts with its tag and its size.


class Unreadable(Exception):
    """The archive is at fault, and not the disk or the agent."""


class Member(NamedTuple):
    name: str
    kind: str  # It is "directory", "file", "link", "hard link" or "device".
    mode: int
    modified: int  # The time is in nanoseconds.
    link: str
    blocks: Callable[[], Iterator[bytes]]  # It yields the content, and raises Unreadable if that is damaged.
    owner: tuple[str, int, str, int] | None = None  # A tar gives user, uid, group and gid.
    sparse: bool = False
    zipped: bool = False


def members(archive: IO[bytes], deadline: Deadline) -> Iterator[Member]:
    """List the members, from the start of the archive. Read a member's blocks before asking for the next."""
    with _reading():
        archive.seek(0)
        start = archive.read(tarfile.BLOCKSIZE)
        archive.seek(0)
        module = _compression_module(start)

        # A plain tar is tried first, as it may start with any name, and end with a zip.
        if _is_tar_header(start):
            yield from _tar_members(archive, deadline, is_checked=False)
        elif module:
            yield from _compressed_tar_members(archive, module, start, deadline)
        elif zipfile.is_zipfile(archive):  # It reads the end of the file, so a launcher may come first.
            yield from _zip_members(archive, deadline)
        elif start.strip(b"\0"):
            raise Unreadable(_why_unsupported(start))


def _compression_module(start: bytes) -> str | None:
    for magic, module in _MODULES.items():
        if re.match(magic, start):
            return module
    return None


def _compressed_tar_members(archive: IO[bytes], module: str, start: bytes, deadline: Deadline) -> Iterator[Member]:
    with _decompressed(archive, module, start) as stream:
        yield from _tar_members(stream, deadline, is_checked=module not in _STOP_IN_SILENCE)
        # The compression's checksum is at its very end.
        while stream.read(_BLOCK):
            deadline.check()


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """On damaged input the readers raise errors of a dozen types, not all of them their own."""
    try:
        yield
    except Exception as error:
        is_disk_error = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
        if is_disk_error or isinstance(error, (MemoryError, Stopped, Unreadable)):
            raise
        raise Unreadable(str(error) or "it is damaged") from error


def _why_unsupported(start: bytes) -> str:
    for magic, name in _UNSUPPORTED.items():
        if start.startswith(magic):
            return f"it was packed by {name}, which is not supported"
    if start.startswith(b"PK"):
        return "it is a zip that is cut short"
    return "it is not an archive"


def _decompressed(archive: IO[bytes], module: str, start: bytes) -> Any:
    try:
        library = importlib.import_module(module)
    except ImportError:
        raise Unreadable(f"this Python has no module {module}") from None

    is_xz = start.startswith(b"\xfd")
    # Left to guess, the module takes the zeros that may pad an xz for the start of an lzma.
    stream = library.open(archive, format=library.FORMAT_XZ) if is_xz else library.open(archive)

    # Each read of the stream itself runs through layers of Python, and a tar is read in very small pieces.
    buffered = io.BufferedReader(stream, _BUFFER)

    first_block = buffered.peek(tarfile.BLOCKSIZE)[: tarfile.BLOCKSIZE]
    if first_block.strip(b"\0") and not _is_tar_header(first_block):
        raise Unreadable("it is compressed, but what it holds is not a tar")
    return buffered


def _is_tar_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


class _RecordingStream:
    """A stream that keeps what was last read from it. For tarfile, that is the header in hand.

    It also keeps its position, which tarfile asks for several times a member, and a decompressor is slow to give.
    """

    def __init__(self, stream: IO[bytes], deadline: Deadline) -> None:
        self._stream = stream
        self._deadline = deadline
        self._position = stream.tell()
        self.seekable = stream.seekable
        self.last = b""
        # tarfile holds all of a member's headers in memory, so they must end before this position.
        self.header_limit = _ALL_HEADERS_OF_A_MEMBER

    def read(self, size: int) -> bytes:
        if self._position > self.header_limit:
            raise Unreadable(f"one of its members has over {_ALL_HEADERS_OF_A_MEMBER:,} bytes of headers")
        self.last = self._stream.read(size)
        self._position += len(self.last)
        return self.last

    def seek(self, position: int) -> None:
        # A decompressor skips by decompressing, which for a long way can outlast any deadline.
        while position - self._position > _BLOCK and self.read(_BLOCK):
            self._deadline.check()
        if position != self._position:
            self._position = self._stream.seek(position)

    def tell(self) -> int:
        return self._position


class _Header(tarfile.TarInfo):
    def _proc_member(self, tar: Any) -> Any:
        """This is tarfile's hook for subclasses. It is called for each header, before what follows that is read."""
        size = self.size
        if self.type == tarfile.XGLTYPE:  # Global records add up, and are kept to the end.
            size += sum(len(key) + len(value) for key, value in tar.pax_headers.items())
        is_too_large = self.type in _EXTENDING_HEADERS and size > LARGEST_HEADER
        if self.size < 0 or is_too_large:
            raise Unreadable(f"one of its headers claims {size:,} bytes")

        # tar --incremental keeps two times where tarfile looks for the first half of a long name.
        block = tar.fileobj.last
        is_gnu = block[_TAR_MAGIC_FIELD] == tarfile.GNU_MAGIC
        times = _INCREMENTAL_TIMES.match(block, _TAR_PREFIX_OFFSET)
        if is_gnu and times:
            self.name = self.name.removeprefix(f"{times[1].decode()}/")
        return super()._proc_member(tar)  # type: ignore[misc]


def _tar_members(stream: IO[bytes], deadline: Deadline, is_checked: bool) -> Iterator[Member]:
    """`is_checked` tells that a compression around the tar shows whether it is whole."""
    recorder: Any = _RecordingStream(stream, deadline)
    with tarfile.open(fileobj=recorder, mode="r:", tarinfo=_Header, encoding="utf-8") as tar:
        while entry := tar.next():
            # Otherwise tarfile keeps every header in memory.
            tar.members.clear()  # type: ignore[attr-defined]
            deadline.check()
            recorder.header_limit = tar.offset + _ALL_HEADERS_OF_A_MEMBER  # The offset is that of the next member.
            if entry.type != _VOLUME_LABEL:
                yield _tar_member(tar, recorder, entry)

    # tarfile takes a damaged or missing header for the end, and would unpack half in silence.
    if recorder.last.strip(b"\0"):
        raise Unreadable("it is damaged or cut short")
    if not recorder.last and not is_checked:
        raise Unreadable("it has no end mark, so it may have been cut short")


def _tar_member(tar: tarfile.TarFile, stream: _RecordingStream, entry: tarfile.TarInfo) -> Member:
    is_sparse = entry.issparse()
    blocks = partial(_blocks_of, tar.extractfile, entry) if is_sparse else partial(_stored_blocks, stream, entry)
    return Member(
        # For a sparse file, tarfile may have kept the stand-in name.
        name=entry.pax_headers.get("GNU.sparse.name", entry.name),
        kind=_tar_kind(entry),
        mode=entry.mode,
        modified=_tar_time(entry),
        link=entry.linkname,
        blocks=blocks,
        owner=(entry.uname, entry.uid, entry.gname, entry.gid),
        sparse=is_sparse,
    )


def _stored_blocks(stream: _RecordingStream, entry: tarfile.TarInfo) -> Iterator[bytes]:
    """Read content that lies in one piece. The reader that tarfile would make costs more than a small file does."""
    with _reading():
        stream.seek(entry.offset_data)
        remaining = entry.size
        while remaining > 0:
            block = stream.read(min(remaining, _BLOCK))
            if not block:
                raise Unreadable("unexpected end of data")
            remaining -= len(block)
            yield block


def _blocks_of(open_entry: Callable[[Any], Any], entry: object) -> Iterator[bytes]:
    with _reading(), open_entry(entry) as source:
        while block := source.read(_BLOCK):
            yield block


def _tar_kind(entry: tarfile.TarInfo) -> str:
    if entry.isdir() or entry.type == _LISTED_DIRECTORY:
        return "directory"
    if entry.isreg():
        return "directory" if entry.name.endswith("/") else "file"
    if entry.issym():
        return "link"
    if entry.islnk():
        return "hard link"
    return "device"


def _tar_time(entry: tarfile.TarInfo) -> int:
    """The time is taken from the pax text where there is one, as a float cannot hold nanoseconds."""
    text = entry.pax_headers.get("mtime", "")
    is_plain_decimal = 0 < len(text) <= _LONGEST_PAX_TIME and "e" not in text.lower()
    if is_plain_decimal:
        with contextlib.suppress(ArithmeticError, ValueError):
            return int(decimal.Decimal(text) * _SECOND)
    return int(entry.mtime) * _SECOND


def _zip_members(archive: IO[bytes], deadline: Deadline) -> Iterator[Member]:
    with zipfile.ZipFile(archive) as zipped:
        for entry in zipped.infolist():
            deadline.check()
            yield _zip_member(zipped, entry)


def _zip_member(zipped: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Member:
    name = _zip_name(entry)
    if entry.flag_bits & _ZIP_ENCRYPTED_FLAG:
        raise Unreadable(f'"{name}" needs a password')

    unix_mode = 0
    if entry.create_system == _ZIP_MADE_ON_UNIX:
        unix_mode = entry.external_attr >> 16

    link = ""
    if name.endswith("/"):
        kind = "directory"
    elif stat.S_ISLNK(unix_mode):
        kind = "link"
        link = os.fsdecode(zipped.open(entry).read(LONGEST_LINK + 1))
    else:
        kind = "file"

    default_mode = 0o755 if kind == "directory" else 0o644
    mode = stat.S_IMODE(unix_mode) or default_mode
    return Member(name, kind, mode, _zip_time(entry), link, partial(_blocks_of, zipped.open, entry), zipped=True)


def _zip_name(entry: zipfile.ZipInfo) -> str:
    name = entry.filename
    if entry.create_system != _ZIP_MADE_ON_UNIX:
        # Old Windows tools wrote backslashes.
        name = name.replace("\\", "/")
    if not entry.flag_bits & _ZIP_UTF8_FLAG:
        # Info-ZIP writes UTF-8 and does not say so.
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name


def _zip_time(entry: zipfile.ZipInfo) -> int:
    """The extra field "UT" has the time in UTC. The zip's own field has no zone, and only even seconds."""
    for tag, data in _zip_extra_fields(entry.extra):
        # The field is a byte of flags, and then four bytes for each time that the flags name.
        has_modified_time = tag == b"UT" and len(data) >= 5 and data[0] & 1
        if has_modified_time:
            is_after_2038 = entry.date_time[0] >= 2038
            return int.from_bytes(data[1:5], "little", signed=not is_after_2038) * _SECOND
    return int(time.mktime((*entry.date_time, 0, 0, -1))) * _SECOND


def _zip_extra_fields(extra: bytes) -> Iterator[tuple[bytes, bytes]]:
    while len(extra) >= _ZIP_EXTRA_HEADER.size:
        tag, size = _ZIP_EXTRA_HEADER.unpack_from(extra)
        rest = extra[_ZIP_EXTRA_HEADER.size :]
        yield tag, rest[:size]
        extra = rest[size:]
