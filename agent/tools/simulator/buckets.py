"""What S3 holds: objects in memory, over a folder that is read and never changed."""

from __future__ import annotations

import hashlib
import os
import time
import uuid
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Object:
    content: bytes | Path
    size: int
    etag: str
    modified: float
    content_encoding: str | None = None
    version: str = "null"  # as S3 calls one that was put with versioning off


class Buckets:
    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self.regions: dict[str, str] = {}  # by bucket; the others are in the instance's region
        self.can_list = True
        self.public: set[str] = set()
        self.versioned: set[str] = set()  # these keep every version
        self.locked: set[str] = set()  # these have Object Lock, with a default retention
        self.newest_stands_in = False  # for a version that does not exist
        self.page_size = 1000
        self.latency = 0.0
        self.bytes_per_second: float | None = None
        self._folder = Path(folder) if folder else None
        self._objects: dict[str, dict[str, Object | None]] = {}  # None hides a file in the folder
        self._versions: dict[tuple[str, str, str], Object] = {}

    def create(self, bucket: str) -> None:
        self._objects.setdefault(bucket, {})

    def put(
        self, bucket: str, key: str, content: bytes, content_encoding: str | None = None, modified: float | None = None
    ) -> Object:
        stored = _object(content, uuid.uuid4().hex if bucket in self.versioned else "null", content_encoding)
        stored = stored if modified is None else replace(stored, modified=modified)
        self._objects.setdefault(bucket, {})[key] = self._versions[bucket, key, stored.version] = stored
        return stored

    def put_older(self, bucket: str, key: str, version: str, content: bytes) -> None:
        self._versions[bucket, key, version] = _object(content, version)

    def get(self, bucket: str, key: str) -> bytes:
        found = self.find(bucket, key)
        if found is None:
            raise KeyError(f"s3://{bucket}/{key}")
        return found.content if isinstance(found.content, bytes) else found.content.read_bytes()

    def delete(self, bucket: str, key: str) -> None:
        self._objects.setdefault(bucket, {})[key] = None
        if bucket not in self.versioned:
            self._versions.pop((bucket, key, "null"), None)

    def keys(self, bucket: str, prefix: str = "", after: str = "") -> list[str]:
        names = set(self._objects.get(bucket, {}))
        if root := self._path(bucket):
            names.update(path.relative_to(root).as_posix() for path in root.rglob("*"))
        return sorted(name for name in names if name > after and name.startswith(prefix) and self.find(bucket, name))

    def exists(self, bucket: str) -> bool:
        root = self._path(bucket)
        named = bucket in self._objects or bucket in self.regions or bucket in self.public
        return named or (root is not None and os.path.isdir(root))

    def find(self, bucket: str, key: str) -> Object | None:
        if key in self._objects.get(bucket, {}):
            return self._objects[bucket][key]
        path = self._path(bucket, *key.split("/"))
        if path is None or not os.path.isfile(path):
            return None
        stat = path.stat()
        # Shaped like the ETag of a multipart upload, which is no MD5 either. Hashing gigabytes would stall.
        digest = hashlib.sha256(f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns}".encode()).hexdigest()
        return Object(path, stat.st_size, f'"{digest[:32]}-1"', stat.st_mtime)

    def find_version(self, bucket: str, key: str, version: str) -> Object | None:
        newest = self.find(bucket, key)
        if found := self._versions.get((bucket, key, version)):
            return found
        return newest if newest and (self.newest_stands_in or newest.version == version) else None

    def _path(self, *parts: str) -> Path | None:
        # To S3 these are ordinary characters in a name; on disk they would lead out of the folder.
        if self._folder is None or any(part in ("", ".", "..") or "/" in part for part in parts):
            return None
        return self._folder.joinpath(*parts)


def _object(content: bytes, version: str, content_encoding: str | None = None) -> Object:
    etag = f'"{hashlib.md5(content, usedforsecurity=False).hexdigest()}"'
    return Object(content, len(content), etag, time.time(), content_encoding, version)
