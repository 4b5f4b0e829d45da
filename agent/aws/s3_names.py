"""Parses s3:// URLs. A key is taken as written, as the AWS CLI takes it: nothing in it is percent-decoded."""

from __future__ import annotations

import re
from typing import NamedTuple

VERSION_MARK = "?versionId="
# An access point's ARN stands where a bucket's name does, and has a slash of its own.
_BUCKET = re.compile(r"arn:(?:[^:/]*:){4}(?:outpost[/:][^/:]+[/:])?accesspoint[/:][^/]+|[^/]*")


class Location(NamedTuple):
    bucket: str
    key: str  # It may also be a prefix.

    @classmethod
    def parse(cls, url: str) -> Location:
        path = url.removeprefix("s3://")
        bucket = _BUCKET.findall(path)[0]
        key = path.removeprefix(bucket).removeprefix("/")
        return cls(bucket, key)

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    def folder(self) -> Location:
        """Return this place as a prefix: its key ends in one slash, or is empty for the whole bucket."""
        key = self.key.rstrip("/")
        if key:
            key += "/"
        return Location(self.bucket, key)


class Object(NamedTuple):
    bucket: str
    key: str
    version_id: str | None = None  # None stands for the newest version.

    @classmethod
    def parse(cls, url: str) -> Object:
        """Parse a URL that a user wrote. A key from a listing names no version, whatever it holds."""
        version_id = None
        if VERSION_MARK in url:
            url, _, version_id = url.rpartition(VERSION_MARK)
        location = Location.parse(url)
        return cls(location.bucket, location.key, version_id)

    def __str__(self) -> str:
        return f"{self.location}{self.query}"

    @property
    def location(self) -> Location:
        return Location(self.bucket, self.key)

    @property
    def query(self) -> str:
        if self.version_id is None:
            return ""
        return VERSION_MARK + self.version_id

    def problem(self) -> str:
        """Say why this can name no object, or nothing if it can name one."""
        if self.version_id == "":
            return f"has nothing after {VERSION_MARK}: give the version's id, which needs a bucket with versioning"
        names_a_prefix = self.key.endswith("/") or not self.key
        if self.version_id and names_a_prefix:
            return f"is a prefix, and {VERSION_MARK} names a version of one object: remove it, or name an archive"
        if not self.key:
            return "needs a key after the bucket"
        return ""


def is_prefix(url: str) -> bool:
    return url.startswith("s3://") and url.endswith("/") and VERSION_MARK not in url
