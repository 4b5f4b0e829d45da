"""S3's API, path style."""

from __future__ import annotations

import base64
import hashlib
import io
import re
import zlib
from email.utils import formatdate
from typing import TYPE_CHECKING
from urllib.parse import quote_plus

from .policy import authorize, not_authorized, permitted
from .replies import AwsError, denied, invalid, timestamp, xml
from .request import Request
from .server import Reply, read_chunks

if TYPE_CHECKING:
    from .simulator import SimulatedAws


def get_object(aws: SimulatedAws, request: Request) -> Reply:
    params = request.params
    bucket, key, version = params["Bucket"], params["Key"], params.get("versionId")
    arn = _open_bucket(aws, request)
    authorize(aws, request, f"{arn}/{key}", action="s3:GetObjectVersion" if version else "s3:GetObject")
    if version is not None and not re.fullmatch(r"[\w.+/=-]+", version):  # reported; S3 knows its ids' exact form
        raise AwsError(400, "InvalidArgument", "Invalid version id specified")
    found = aws.s3.find_version(bucket, key, version) if version else aws.s3.find(bucket, key)
    if found is None:
        # A guess, the stricter one: a read has no s3:prefix, so a ListBucket limited by one does not count.
        if not (aws.s3.can_list and request.region and permitted(aws, request, "s3:ListBucket", arn)):
            raise not_authorized(request, "s3:ListBucket", arn)
        if version:
            raise AwsError(404, "NoSuchVersion", "The specified version does not exist.")
        raise AwsError(404, "NoSuchKey", "The specified key does not exist.")
    if params.get("If-Match", "*").strip('"') not in ("*", found.etag.strip('"')):
        raise AwsError(412, "PreconditionFailed", "At least one of the pre-conditions you specified did not hold")

    headers = {
        "Accept-Ranges": "bytes",
        "Content-Type": "binary/octet-stream",
        "ETag": found.etag,
        "Last-Modified": formatdate(found.modified, usegmt=True),
    }
    if found.content_encoding:
        headers["Content-Encoding"] = found.content_encoding
    if bucket in aws.s3.versioned:
        headers["x-amz-version-id"] = found.version
    span = _span(params.get("Range", ""), found.size)
    if span:
        headers["Content-Range"] = f"bytes {span[0]}-{span[-1]}/{found.size}"
    body = found.content if isinstance(found.content, bytes) else found.content.open("rb")
    return Reply(206 if span else 200, body, headers, span or range(found.size), aws.s3.bytes_per_second)


def put_object(aws: SimulatedAws, request: Request) -> Reply:
    bucket, key = request.params["Bucket"], request.params["Key"]
    authorize(aws, request, f"{_open_bucket(aws, request)}/{key}")
    if "uploadId" in request.params:
        raise AwsError(501, "NotImplemented", "Multipart uploads are not simulated")
    content, headers = request.http.body, request.http.headers
    encodings = headers.get("content-encoding", "").replace(",", " ").split()
    if "aws-chunked" in encodings:
        encodings.remove("aws-chunked")
        try:
            content, trailers = read_chunks(io.BytesIO(content))
        except ValueError:
            raise AwsError(400, "IncompleteBody", "The request body terminated unexpectedly") from None
        headers = {**headers, **trailers}
    _check_digests(content, headers)
    if bucket in aws.s3.locked and not any(n == "content-md5" or n.startswith("x-amz-checksum-") for n in headers):
        message = "Content-MD5 OR x-amz-checksum- HTTP header is required for Put Object requests with Object Lock"
        raise AwsError(400, "InvalidRequest", message)
    stored = aws.s3.put(bucket, key, content, ",".join(encodings) or None)
    aws.timeline.note("s3", f"stored s3://{bucket}/{key} ({stored.size} bytes)")
    version = {"x-amz-version-id": stored.version} if bucket in aws.s3.versioned else {}
    return Reply(headers={"ETag": stored.etag, **version})


def list_objects(aws: SimulatedAws, request: Request) -> Reply:
    params = request.params
    if params.get("list-type") != "2":
        raise AwsError(501, "NotImplemented", "Of the bucket's operations, only ListObjectsV2 is simulated")
    _open_listing(aws, request)
    bucket, prefix, delimiter = params["Bucket"], params.get("prefix", ""), params.get("delimiter")
    try:
        after = bytes.fromhex(params.get("continuation-token", "")).decode() or params.get("start-after", "")
        limit = int(params.get("max-keys", 1000))
    except ValueError:
        raise invalid(request, "The continuation token or max-keys is incorrect") from None

    rolled_up: dict[str, bool] = {}  # each entry, and whether it stands for all the keys below it
    for key in aws.s3.keys(bucket, prefix, after):
        end = key.find(delimiter, len(prefix)) if delimiter else -1
        rolled_up[key[:end] + delimiter if delimiter and end >= 0 else key] = end >= 0
    names = [name for name in rolled_up if name > after]
    page = names[: min(limit, aws.s3.page_size)]
    truncated = 0 < len(page) < len(names)

    def shown(name: str) -> str:
        return quote_plus(name, safe="/") if params.get("encoding-type") == "url" else name

    listing = {
        "Name": bucket,
        "Prefix": shown(prefix),
        "KeyCount": len(page),
        "MaxKeys": limit,
        "EncodingType": params.get("encoding-type"),
        "IsTruncated": truncated,
        "NextContinuationToken": page[-1].encode().hex() if truncated else None,
        "Contents": tuple(
            {
                "Key": shown(name),
                "LastModified": timestamp(found.modified),
                "ETag": found.etag,
                "Size": found.size,
                "StorageClass": "STANDARD",
            }
            for name in page
            if not rolled_up[name] and (found := aws.s3.find(bucket, name))
        ),
        "CommonPrefixes": tuple({"Prefix": shown(name)} for name in page if rolled_up[name]),
    }
    return xml(200, "ListBucketResult", listing)


def _region(aws: SimulatedAws, request: Request) -> str:
    return aws.s3.regions.get(request.params["Bucket"], aws.instance.region)


def _open_bucket(aws: SimulatedAws, request: Request) -> str:
    """Make the checks that come before IAM's, and return the bucket's ARN."""
    bucket, region = request.params["Bucket"], _region(aws, request)
    if not aws.s3.exists(bucket):
        raise AwsError(404, "NoSuchBucket", "The specified bucket does not exist")
    if len(request.params["Key"].encode()) > 1024:
        raise AwsError(400, "KeyTooLongError", "Your key is too long")
    if request.region is None:
        if bucket not in aws.s3.public or request.call.action not in ("GetObject", "HeadObject"):
            raise denied(request, "Access Denied")
    elif request.region != region:
        message = f"The region '{request.region}' is wrong; expecting '{region}'"
        raise AwsError(400, "AuthorizationHeaderMalformed", message, {"x-amz-bucket-region": region})
    return f"arn:{aws.instance.partition}:s3:::{bucket}"


def _open_listing(aws: SimulatedAws, request: Request) -> None:
    arn, prefix = _open_bucket(aws, request), request.params.get("prefix")
    context = {} if prefix is None else {"s3:prefix": prefix}
    if not (aws.s3.can_list and permitted(aws, request, "s3:ListBucket", arn, context)):
        error = not_authorized(request, "s3:ListBucket", arn)
        error.headers["x-amz-bucket-region"] = _region(aws, request)  # reported: even a refusal names it
        raise error


def _span(header: str, size: int) -> range | None:
    match = re.fullmatch(r"bytes=(\d*)-(\d*)", header)
    first, last = match.groups() if match else ("", "")
    if not (first or last) or (first and last and int(last) < int(first)):
        return None  # several ranges, or a malformed one, get the whole object
    if first:
        span = range(int(first), min(int(last) + 1, size) if last else size)
    else:
        span = range(max(0, size - int(last)), size)
    if not span:  # reported: so is any range of an empty object
        raise AwsError(416, "InvalidRange", "The requested range is not satisfiable")
    return span


def _check_digests(content: bytes, headers: dict[str, str]) -> None:
    sha256 = hashlib.sha256(content)
    signed = headers.get("x-amz-content-sha256", "")
    if len(signed) == 64 and signed != sha256.hexdigest():
        raise AwsError(400, "XAmzContentSHA256Mismatch", "The provided 'x-amz-content-sha256' does not match.")
    digests = {
        "content-md5": hashlib.md5(content, usedforsecurity=False).digest(),
        "x-amz-checksum-crc32": zlib.crc32(content).to_bytes(4, "big"),
        "x-amz-checksum-sha256": sha256.digest(),
    }
    for name, digest in digests.items():
        if name in headers and headers[name] != base64.b64encode(digest).decode():
            raise AwsError(400, "BadDigest", f"The {name} you specified did not match what we received.")
