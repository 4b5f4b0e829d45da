"""What S3 holds: objects in memory, over a folder that is read and never changed."""

from __future__ import annotations

import hashlib
import os
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Object:
    content: bytes | Path
    size: int
    etag: str
    modified: float
    content_encoding: str | None = None

    @property
    def version(self) -> str:
        return hashlib.sha256(f"{self.etag} {self.modified}".encode()).hexdigest()[:32]


class Buckets:
    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self.regions: dict[str, str] = {}  # by bucket; the others are in the instance's region
        self.can_list = True
        self.public: set[str] = set()
        self.versioned: set[str] = set()  # these give a version id; only the newest version is kept
        self.page_size = 1000
        self.latency = 0.0
        self.bytes_per_second: float | None = None
        self._folder = Path(folder) if folder else None
        self._objects: dict[str, dict[str, Object | None]] = {}  # None hides a file in the folder

    def create(self, bucket: str) -> None:
        self._objects.setdefault(bucket, {})

    def put(self, bucket: str, key: str, content: bytes, content_encoding: str | None = None) -> Object:
        etag = f'"{hashlib.md5(content, usedforsecurity=False).hexdigest()}"'
        stored = Object(content, len(content), etag, time.time(), content_encoding)
        self._objects.setdefault(bucket, {})[key] = stored
        return stored

    def get(self, bucket: str, key: str) -> bytes:
        found = self.find(bucket, key)
        if found is None:
            raise KeyError(f"s3://{bucket}/{key}")
        return found.content if isinstance(found.content, bytes) else found.content.read_bytes()

    def delete(self, bucket: str, key: str) -> None:
        self._objects.setdefault(bucket, {})[key] = None

    def keys(self, bucket: str) -> list[str]:
        names = set(self._objects.get(bucket, {}))
        if root := self._path(bucket):
            names.update(path.relative_to(root).as_posix() for path in root.rglob("*"))
        return sorted(name for name in names if self.find(bucket, name))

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

    def _path(self, *parts: str) -> Path | None:
        # To S3 these are ordinary characters in a name; on disk they would lead out of the folder.
        if self._folder is None or any(part in ("", ".", "..") or "/" in part for part in parts):
            return None
        return self._folder.joinpath(*parts)
