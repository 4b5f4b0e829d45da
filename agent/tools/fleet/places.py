"""Where the evidence is: a prefix in S3, or a folder that holds a copy of one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from agent.aws import sockets
from agent.aws.connection import Aws
from agent.aws.refusals import translated
from agent.aws.s3_names import Location
from agent.deadline import Deadline
from agent.errors import AgentError, Denied, Missing
from agent.retry import retry

READ_SECONDS = 20


class Item(NamedTuple):
    key: str  # This is the part of the key that follows the prefix.
    size: int
    modified: float


class Place(Protocol):
    def items(self, start: str, after: str = "") -> Iterator[Item]:
        """List, in order, the items whose key begins with `start` and sorts later than `after`."""

    def read(self, item: Item) -> bytes: ...


def place_of(url: str) -> Place:
    if url.startswith("s3://"):
        return Bucket(Location.parse(url).folder())
    if not os.path.isdir(url):
        raise Missing("not_found", f"{url} is neither s3://BUCKET/PREFIX/ nor a folder", "give the config's `evidence`")
    return Folder(Path(url))


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def items(self, start: str, after: str = "") -> Iterator[Item]:
        keys = [path.relative_to(self._path).as_posix() for path in self._path.rglob("*") if path.is_file()]
        for key in sorted(keys):
            if key.startswith(start) and key > after:
                stat = (self._path / key).stat()
                yield Item(key, stat.st_size, stat.st_mtime)

    def read(self, item: Item) -> bytes:
        return (self._path / item.key).read_bytes()


class Bucket:
    def __init__(self, prefix: Location) -> None:
        self._prefix = prefix
        self._aws = Aws(None, on_instance=False)
        try:
            self._region = self._aws.region(Deadline(READ_SECONDS))
        except AgentError:
            # Any region will do to begin with, because S3's answer says where the bucket is.
            self._region = "us-east-1"

    def items(self, start: str, after: str = "") -> Iterator[Item]:
        prefix = self._prefix.key
        request = {"Bucket": self._prefix.bucket, "Prefix": prefix + start}
        if after:
            request["StartAfter"] = prefix + after

        while True:
            page = self._list_page(request)
            for entry in page.get("Contents", []):
                yield Item(entry["Key"].removeprefix(prefix), entry["Size"], entry["LastModified"].timestamp())
            token = page.get("NextContinuationToken")
            if not token:
                return
            request["ContinuationToken"] = token

    def _list_page(self, request: dict[str, Any]) -> Any:
        subject = f"cannot list {self._prefix}"
        try:
            return self._aws.call_patiently(
                "s3", "list_objects_v2", Deadline(), region=self._region, subject=subject, **request
            )
        except Denied as error:
            if error.answer == "AccessDenied":
                error.hint = f"reading evidence takes s3:ListBucket and s3:GetObject on {self._prefix.bucket}"
            raise

    def read(self, item: Item) -> bytes:
        deadline = Deadline(READ_SECONDS)
        location = Location(self._prefix.bucket, self._prefix.key + item.key)
        subject = f"cannot read {location}"

        def attempt() -> bytes:
            reply = self._aws.call(
                "s3",
                "get_object",
                deadline,
                region=self._region,
                subject=subject,
                Bucket=location.bucket,
                Key=location.key,
            )
            with translated(subject), sockets.within(deadline):
                return bytes(reply["Body"].read())

        return retry(attempt, deadline)
