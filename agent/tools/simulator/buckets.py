"""What S3 holds: objects in memory, over a folder that is read and never changed."""

from __future__ import annotations

import hashlib
import os
import time
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

# This is S3's version id for an object that was put while versioning was off.
_UNVERSIONED = "null"


@dataclass(frozen=True)
class Object:
    content: bytes | Path
    size: int
    etag: str
    modified: float
    content_encoding: str | None = None
    version: str = _UNVERSIONED


class Buckets:
    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self.regions: dict[str, str] = {}  # A bucket that is not named here is in the instance's region.
        self.can_list = True
        self.public: set[str] = set()
        self.versioned: set[str] = set()  # These buckets keep every version.
        self.locked: set[str] = set()  # These buckets have Object Lock, with a default retention.
        # These buckets' policies deny a PutObject with any other encryption header. None means no header.
        self.demanded_encryption: dict[str, str | None] = {}
        self.newest_stands_in = False  # If set, a request for an unknown version gets the newest.
        self.page_size = 1000
        self.latency = 0.0
        self.bytes_per_second: float | None = None
        self._folder = Path(folder) if folder else None
        self._objects: dict[str, dict[str, Object | None]] = {}  # None hides a file in the folder.
        self._versions: dict[tuple[str, str, str], Object] = {}

    def create(self, bucket: str) -> None:
        self._objects.setdefault(bucket, {})

    def put(
        self, bucket: str, key: str, content: bytes, content_encoding: str | None = None, modified: float | None = None
    ) -> Object:
        version = uuid.uuid4().hex if bucket in self.versioned else _UNVERSIONED
        stored = _object(content, version, content_encoding)
        if modified is not None:
            stored = replace(stored, modified=modified)
        self._objects.setdefault(bucket, {})[key] = stored
        self._versions[bucket, key, version] = stored
        return stored

    def put_older(self, bucket: str, key: str, version: str, content: bytes) -> None:
        self._versions[bucket, key, version] = _object(content, version)

    def get(self, bucket: str, key: str) -> bytes:
        stored = self.find(bucket, key)
        if stored is None:
            raise KeyError(f"s3://{bucket}/{key}")
        if isinstance(stored.content, bytes):
            return stored.content
        return stored.content.read_bytes()

    def delete(self, bucket: str, key: str) -> None:
        self._objects.setdefault(bucket, {})[key] = None
        if bucket not in self.versioned:
            self._versions.pop((bucket, key, _UNVERSIONED), None)

    def keys(self, bucket: str, prefix: str = "", after: str = "") -> list[str]:
        names = set(self._objects.get(bucket, {}))
        root = self._path(bucket)
        if root:
            names.update(path.relative_to(root).as_posix() for path in root.rglob("*"))

        wanted = [name for name in names if name > after and name.startswith(prefix)]
        # Folders and deleted objects have names too, but are not keys.
        return sorted(name for name in wanted if self.find(bucket, name))

    def exists(self, bucket: str) -> bool:
        if bucket in self._objects or bucket in self.regions or bucket in self.public:
            return True
        root = self._path(bucket)
        return root is not None and os.path.isdir(root)

    def find(self, bucket: str, key: str) -> Object | None:
        if key in self._objects.get(bucket, {}):
            return self._objects[bucket][key]
        path = self._path(bucket, *key.split("/"))
        if path is None or not os.path.isfile(path):
            return None

        stat = path.stat()
        # Hashing gigabytes would stall, so this is shaped like the ETag of a multipart upload, which is no MD5 either.
        digest = hashlib.sha256(f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns}".encode()).hexdigest()
        return Object(path, stat.st_size, f'"{digest[:32]}-1"', stat.st_mtime)

    def find_version(self, bucket: str, key: str, version: str) -> Object | None:
        if (bucket, key, version) in self._versions:
            return self._versions[bucket, key, version]
        newest = self.find(bucket, key)
        if newest is None:
            return None
        if self.newest_stands_in or newest.version == version:
            return newest
        return None

    def _path(self, *parts: str) -> Path | None:
        if self._folder is None:
            return None
        for part in parts:
            # To S3 these are ordinary characters in a name; on disk they would lead out of the folder.
            if part in ("", ".", "..") or "/" in part:
                return None
        return self._folder.joinpath(*parts)


def _object(content: bytes, version: str, content_encoding: str | None = None) -> Object:
    digest = hashlib.md5(content, usedforsecurity=False).hexdigest()
    return Object(content, len(content), f'"{digest}"', time.time(), content_encoding, version)
