"""S3 requests."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterator
from typing import Any

from agent.aws.connection import Aws
from agent.aws.s3_names import Location, Object
from agent.deadline import Deadline
from agent.errors import AgentError, Denied, Missing, Transient


def request_for(source: Object) -> dict[str, Any]:
    if problem := source.problem():
        raise AgentError("download_failed", f"{source} {problem}")
    version = {"VersionId": source.version_id} if source.version_id else {}
    return {"Bucket": source.bucket, "Key": source.key, **version, "subject": f"cannot read {source}"}


def version_of(reply: dict[str, Any]) -> str:
    """The ETag, which a listing gives too, and which stays the same when the same bytes are put again."""
    return str(reply.get("ETag", "")).strip('"')


def object_version(aws: Aws, source: Object, deadline: Deadline) -> str:
    """By a HEAD, which needs no KMS key. Its refusal has no body, so a read then finds the reason."""
    try:
        return version_of(aws.call_patiently("s3", "head_object", deadline, **request_for(source)))
    except Transient:
        raise
    except AgentError:
        return try_reading(aws, source, deadline)


def try_reading(aws: Aws, source: Object, deadline: Deadline) -> str:
    """Ask for the first byte, which fails as a download would. Returns the version."""
    request = request_for(source)
    with explained(source):
        try:
            reply = aws.call_patiently("s3", "get_object", deadline, Range="bytes=0-0", **request)
        except AgentError as error:
            if error.answer != "InvalidRange":
                raise
            reply = aws.call_patiently("s3", "get_object", deadline, **request)  # it is empty
    reply["Body"].close()
    return version_of(reply)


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


def put_object(aws: Aws, place: Location, body: bytes, deadline: Deadline) -> None:
    """For evidence. A bucket's policy may deny each write that names no encryption, or not the one that it wants."""
    request: dict[str, Any] = {"Bucket": place.bucket, "Key": place.key, "Body": body}
    refusals = []
    # With none named first, as naming one overrides the bucket's own default.
    for encryption in ({}, {"ServerSideEncryption": "AES256"}, {"ServerSideEncryption": "aws:kms"}):
        try:
            aws.call(
                "s3", "put_object", deadline, subject=f"cannot write {place}", is_signal=True, **request, **encryption
            )
            return
        except Denied as error:
            refusals.append(error)
            # To those outside its organisation, S3 gives no reason at all.
            gives_reason = "is not authorized" in error.message
            may_be_the_policy = "explicit deny" in error.message or not gives_reason
            if error.answer != "AccessDenied" or "kms:" in error.message or not may_be_the_policy:
                break
    raise refusals[0]


def is_absent(aws: Aws, url: str, error: AgentError, deadline: Deadline) -> bool:
    """Whether this failure to read the URL means that it is not there. A listing tells a denial from an absence."""
    if not _may_be_absence(error):
        return False
    if not isinstance(error, Denied):
        return True
    source = Object.parse(url)
    request: dict[str, Any] = {"Bucket": source.bucket, "Prefix": source.key, "MaxKeys": 1}
    try:
        page = aws.call_patiently("s3", "list_objects_v2", deadline, subject=f"cannot list {source}", **request)
    except Transient:
        raise
    except AgentError:  # nothing can tell, so only an outright denial of the read counts against it
        return not ("explicit deny" in error.message and "s3:GetObject" in error.message)
    # A key sorts before all the longer ones that begin with it.
    is_listed = any(found["Key"] == source.key for found in page.get("Contents", []))
    if is_listed:
        error.hint = f"the object is there, as a listing shows: let the role read it, in {source.bucket}"
    return not is_listed


def _may_be_absence(error: AgentError) -> bool:
    """S3 hides a missing key behind a 403 from those who may not list the bucket."""
    if isinstance(error, Missing):
        return error.answer not in ("NoSuchBucket", "NoSuchAccessPoint")
    return isinstance(error, Denied) and error.answer == "AccessDenied" and "kms:" not in error.message


@contextlib.contextmanager
def explained(source: Object) -> Iterator[None]:
    what, action = ("version", "s3:GetObjectVersion") if source.version_id else ("key", "s3:GetObject")
    try:
        yield
    except AgentError as error:
        if isinstance(error, Denied) and _may_be_absence(error):
            error.hint = (
                f"either the {what} is missing or the permission is: without s3:ListBucket, S3 says 403 for both. "
                f"Check that the object exists, and that the role has {action} on {source.bucket}"
            )
        elif source.version_id and error.answer in ("NoSuchVersion", "InvalidArgument", "MethodNotAllowed"):
            error.hint = "check that the id is of this key, is not a delete marker's, and has not expired"
        elif isinstance(error, Missing):
            error.hint = "check the bucket's name and the key, and that the object was uploaded before the launch"
        raise
