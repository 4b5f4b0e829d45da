"""S3 requests."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from agent.aws.connection import Aws
from agent.deadline import Deadline
from agent.errors import AgentError, Denied, Missing


class Location(NamedTuple):
    bucket: str
    key: str

    @classmethod
    def parse(cls, url: str) -> Location:
        """The key is taken as written, as the AWS CLI takes it: nothing in it is percent-decoded."""
        bucket, _, key = url.removeprefix("s3://").partition("/")
        return cls(bucket, key)

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    def request(self) -> dict[str, Any]:
        return {"Bucket": self.bucket, "Key": self.key, "subject": f"cannot read {self}"}


def version_of(reply: dict[str, Any]) -> str:
    """The ETag, which a listing gives too, and which stays the same when the same bytes are put again."""
    return str(reply.get("ETag", "")).strip('"')


def object_version(aws: Aws, location: Location, deadline: Deadline) -> str:
    with explained(location):
        return version_of(aws.call_patiently("s3", "head_object", deadline, **location.request()))


def list_objects(aws: Aws, prefix: Location, deadline: Deadline) -> dict[str, str]:
    """Each key with its version, leaving out the empty "folders" that the console makes."""
    found: dict[str, str] = {}
    request = {"Bucket": prefix.bucket, "Prefix": prefix.key, "subject": f"cannot list {prefix}"}
    while True:
        try:
            page = aws.call_patiently("s3", "list_objects_v2", deadline, **request)
        except Denied as error:
            if error.answer != "AccessDenied":
                raise
            raise AgentError(error.code, error.message, f"give the role s3:ListBucket on {prefix.bucket}") from error
        found.update((o["Key"], version_of(o)) for o in page.get("Contents", []) if not o["Key"].endswith("/"))
        if not page.get("NextContinuationToken"):
            return found
        request["ContinuationToken"] = page["NextContinuationToken"]


def listing_version(objects: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(sorted(objects.items())).encode()).hexdigest()[:32]


def is_absence(error: AgentError) -> bool:
    """S3 hides a missing key behind a 403 from those who may not list the bucket."""
    if isinstance(error, Missing):
        return error.answer != "NoSuchBucket"
    return isinstance(error, Denied) and error.answer in ("AccessDenied", "403") and "kms:" not in error.message


@contextlib.contextmanager
def explained(location: Location) -> Iterator[None]:
    try:
        yield
    except Denied as error:
        if is_absence(error):
            error.hint = (
                "either the key is missing or the permission is: without s3:ListBucket, S3 says 403 for both. "
                f"Check that the object exists, and that the role has s3:GetObject on {location.bucket}"
            )
        raise
    except Missing as error:
        error.hint = "check the bucket's name and the key, and that the object was uploaded before the launch"
        raise
