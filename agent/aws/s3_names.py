"""What an s3:// URL names. A key is taken as written, as the AWS CLI takes it: nothing in it is percent-decoded."""

from __future__ import annotations

import re
from typing import NamedTuple

VERSION_MARK = "?versionId="
# An access point's ARN stands where a bucket's name does, and has a slash of its own.
_BUCKET = re.compile(r"arn:(?:[^:/]*:){4}(?:outpost[/:][^/:]+[/:])?accesspoint[/:][^/]+|[^/]*")


class Location(NamedTuple):
    bucket: str
    key: str  # or a prefix

    @classmethod
    def parse(cls, url: str) -> Location:
        path = url.removeprefix("s3://")
        bucket = _BUCKET.findall(path)[0]
        return cls(bucket, path[len(bucket) + 1 :])

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    def folder(self) -> Location:
        return self._replace(key=f"{self.key.rstrip('/')}/" if self.key.rstrip("/") else "")


class Object(NamedTuple):
    bucket: str
    key: str
    version_id: str | None = None  # None for whichever is the newest

    @classmethod
    def parse(cls, url: str) -> Object:
        """Only for a URL that a user wrote. A key from a listing names no version, whatever it holds."""
        plain, mark, version_id = url.rpartition(VERSION_MARK)
        return cls(*Location.parse(plain), version_id) if mark else cls(*Location.parse(url))

    def __str__(self) -> str:
        return f"{self.location}{self.query}"

    @property
    def location(self) -> Location:
        return Location(self.bucket, self.key)

    @property
    def query(self) -> str:
        return "" if self.version_id is None else VERSION_MARK + self.version_id

    def problem(self) -> str:
        """Why this can name no object, if it cannot."""
        if self.version_id == "":
            return f"has nothing after {VERSION_MARK}: give the version's id, which needs a bucket with versioning"
        if self.version_id and (self.key.endswith("/") or not self.key):
            return f"is a prefix, and {VERSION_MARK} names a version of one object: remove it, or name an archive"
        return "" if self.key else "needs a key after the bucket"


def is_prefix(url: str) -> bool:
    return url.startswith("s3://") and url.endswith("/") and VERSION_MARK not in url
