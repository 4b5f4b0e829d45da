"""Lists, probes and writes S3 objects, and explains why a read of one has failed."""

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
    """Return the arguments that name this object to `Aws.call`."""
    problem = source.problem()
    if problem:
        raise AgentError("download_failed", f"{source} {problem}")

    request = {"Bucket": source.bucket, "Key": source.key, "subject": f"cannot read {source}"}
    if source.version_id:
        request["VersionId"] = source.version_id
    return request


def version_of(reply: dict[str, Any]) -> str:
    """Return the ETag, which a listing gives too, and which stays the same when the same bytes are put again."""
    return str(reply.get("ETag", "")).strip('"')


def object_version(aws: Aws, source: Object, deadline: Deadline) -> str:
    """Ask by a HEAD, which needs no KMS key. Its error reply has no body, so a read then finds the reason."""
    try:
        return version_of(aws.call_patiently("s3", "head_object", deadline, **request_for(source)))
    except Transient:
        raise
    except AgentError:
        return try_reading(aws, source, deadline)


def try_reading(aws: Aws, source: Object, deadline: Deadline) -> str:
    """Ask for the first byte, which fails as a download would. Return the version."""
    request = request_for(source)
    with with_hints(source):
        try:
            reply = aws.call_patiently("s3", "get_object", deadline, Range="bytes=0-0", **request)
        except AgentError as error:
            if error.answer != "InvalidRange":
                raise
            reply = aws.call_patiently("s3", "get_object", deadline, **request)  # The object is empty.
    reply["Body"].close()
    return version_of(reply)


def list_objects(aws: Aws, prefix: Location, deadline: Deadline) -> dict[str, str]:
    """Return each key with its version, leaving out the empty "folders" that the console makes."""
    versions: dict[str, str] = {}
    request = {"Bucket": prefix.bucket, "Prefix": prefix.key, "subject": f"cannot list {prefix}"}
    while True:
        try:
            page = aws.call_patiently("s3", "list_objects_v2", deadline, **request)
        except Denied as error:
            if error.answer != "AccessDenied":
                raise
            raise AgentError(error.code, error.message, f"give the role s3:ListBucket on {prefix.bucket}") from error

        for entry in page.get("Contents", []):
            if not entry["Key"].endswith("/"):
                versions[entry["Key"]] = version_of(entry)
        if not page.get("NextContinuationToken"):
            return versions
        request["ContinuationToken"] = page["NextContinuationToken"]


def listing_version(objects: dict[str, str]) -> str:
    """Return one version for a whole listing, which changes when any of its objects does."""
    text = json.dumps(sorted(objects.items()))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def put_object(aws: Aws, place: Location, body: bytes, deadline: Deadline) -> None:
    """Upload evidence. A bucket's policy may deny any write that does not name the encryption that it wants."""
    subject = f"cannot write {place}"
    denials = []
    # At first none is named, as naming one overrides the bucket's own default.
    for encryption in (None, "AES256", "aws:kms"):
        request: dict[str, Any] = {"Bucket": place.bucket, "Key": place.key, "Body": body}
        if encryption:
            request["ServerSideEncryption"] = encryption
        try:
            aws.call("s3", "put_object", deadline, subject=subject, is_signal=True, **request)
            return
        except Denied as error:
            denials.append(error)
            if not _may_be_the_buckets_policy(error):
                break
    raise denials[0]


def _may_be_the_buckets_policy(error: Denied) -> bool:
    if error.answer != "AccessDenied" or "kms:" in error.message:
        return False
    # To those outside its organisation, S3 gives no reason at all.
    gives_reason = "is not authorized" in error.message
    return "explicit deny" in error.message or not gives_reason


def is_absent(aws: Aws, url: str, error: AgentError, deadline: Deadline) -> bool:
    """Tell whether this failure to read the URL means that it is not there. A listing tells denial from absence."""
    if not _may_be_absence(error):
        return False
    if not isinstance(error, Denied):
        return True

    source = Object.parse(url)
    try:
        is_listed = _is_listed(aws, source, deadline)
    except Transient:
        raise
    except AgentError:
        # Nothing can tell, so the object counts as absent unless the read was denied outright.
        is_denied_outright = "explicit deny" in error.message and "s3:GetObject" in error.message
        return not is_denied_outright

    if is_listed:
        error.hint = f"the object is there, as a listing shows: let the role read it, in {source.bucket}"
    return not is_listed


def _is_listed(aws: Aws, source: Object, deadline: Deadline) -> bool:
    """One entry is enough, as a key sorts before all the longer ones that begin with it."""
    request = {"Bucket": source.bucket, "Prefix": source.key, "MaxKeys": 1}
    page = aws.call_patiently("s3", "list_objects_v2", deadline, subject=f"cannot list {source}", **request)
    return any(entry["Key"] == source.key for entry in page.get("Contents", []))


def _may_be_absence(error: AgentError) -> bool:
    """S3 hides a missing key behind a 403 from those who may not list the bucket."""
    if isinstance(error, Missing):
        return error.answer not in ("NoSuchBucket", "NoSuchAccessPoint")
    return isinstance(error, Denied) and error.answer == "AccessDenied" and "kms:" not in error.message


@contextlib.contextmanager
def with_hints(source: Object) -> Iterator[None]:
    """Give a failure to read this object a hint that fits S3."""
    what = "version" if source.version_id else "key"
    action = "s3:GetObjectVersion" if source.version_id else "s3:GetObject"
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
