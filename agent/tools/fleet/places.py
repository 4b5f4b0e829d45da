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
    key: str  # below the prefix
    size: int
    modified: float


class Place(Protocol):
    def items(self, start: str, after: str = "") -> Iterator[Item]:
        """Those whose key starts so, in order."""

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
        found = {path.relative_to(self._path).as_posix(): path for path in self._path.rglob("*") if path.is_file()}
        for key in sorted(key for key in found if key.startswith(start) and key > after):
            yield Item(key, found[key].stat().st_size, found[key].stat().st_mtime)

    def read(self, item: Item) -> bytes:
        return (self._path / item.key).read_bytes()


class Bucket:
    def __init__(self, prefix: Location) -> None:
        self._prefix, self._aws = prefix, Aws(None, on_instance=False)
        try:
            self._region = self._aws.region(Deadline(READ_SECONDS))
        except AgentError:  # S3 says where the bucket is
            self._region = "us-east-1"

    def items(self, start: str, after: str = "") -> Iterator[Item]:
        bucket, prefix = self._prefix
        request = {"Bucket": bucket, "Prefix": prefix + start, **({"StartAfter": prefix + after} if after else {})}
        request.update(region=self._region, subject=f"cannot list {self._prefix}")
        while True:
            try:
                page = self._aws.call_patiently("s3", "list_objects_v2", Deadline(), **request)
            except Denied as error:
                if error.answer == "AccessDenied":
                    error.hint = f"reading evidence takes s3:ListBucket and s3:GetObject on {bucket}"
                raise
            for found in page.get("Contents", []):
                yield Item(found["Key"][len(prefix) :], found["Size"], found["LastModified"].timestamp())
            if not page.get("NextContinuationToken"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def read(self, item: Item) -> bytes:
        deadline, place = Deadline(READ_SECONDS), self._prefix._replace(key=self._prefix.key + item.key)

        def attempt() -> bytes:
            request: dict[str, Any] = {"region": self._region, "subject": f"cannot read {place}"}
            reply = self._aws.call("s3", "get_object", deadline, Bucket=place.bucket, Key=place.key, **request)
            with translated(request["subject"]), sockets.within(deadline):
                return bytes(reply["Body"].read())

        return retry(attempt, deadline)
