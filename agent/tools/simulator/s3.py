"""S3's API, path style."""

from __future__ import annotations

import base64
import hashlib
import io
import re
import zlib
from email.utils import formatdate
from urllib.parse import quote_plus

from .account import Account
from .buckets import Object
from .policy import authorize, not_authorized, permitted
from .replies import AwsError, denied, invalid, timestamp, xml
from .request import Request
from .server import Reply, read_chunks

_LONGEST_KEY_BYTES = 1024
_DEFAULT_MAX_KEYS = 1000
_SHA256_HEX_LENGTH = 64


def get_object(aws: Account, request: Request) -> Reply:
    params = request.params
    stored = _authorized_object(aws, request)
    wanted_etag = params.get("If-Match", "*").strip('"')
    if wanted_etag not in ("*", stored.etag.strip('"')):
        raise AwsError(412, "PreconditionFailed", "At least one of the pre-conditions you specified did not hold")

    headers = {
        "Accept-Ranges": "bytes",
        "Content-Type": "binary/octet-stream",
        "ETag": stored.etag,
        "Last-Modified": formatdate(stored.modified, usegmt=True),
    }
    if stored.content_encoding:
        headers["Content-Encoding"] = stored.content_encoding
    if params["Bucket"] in aws.s3.versioned:
        headers["x-amz-version-id"] = stored.version

    span = _requested_span(params.get("Range", ""), stored.size)
    if span:
        status = 206
        headers["Content-Range"] = f"bytes {span[0]}-{span[-1]}/{stored.size}"
    else:
        status = 200
        span = range(stored.size)
    body = stored.content if isinstance(stored.content, bytes) else stored.content.open("rb")
    return Reply(status, body, headers, span, aws.s3.bytes_per_second)


def _authorized_object(aws: Account, request: Request) -> Object:
    bucket = request.params["Bucket"]
    key = request.params["Key"]
    version = request.params.get("versionId")
    bucket_arn = _open_bucket(aws, request)
    action = "s3:GetObjectVersion" if version else "s3:GetObject"
    authorize(aws, request, f"{bucket_arn}/{key}", action=action)
    if version is not None and not re.fullmatch(r"[\w.+/=-]+", version):
        # Reported. The real S3 is stricter, as it knows the exact form of its ids.
        raise AwsError(400, "InvalidArgument", "Invalid version id specified")

    stored = aws.s3.find_version(bucket, key, version) if version else aws.s3.find(bucket, key)
    if stored is not None:
        return stored

    # Only a caller that may list the bucket learns that an object is missing.
    # A guess, the stricter one: a read has no s3:prefix, so a ListBucket limited by one does not count.
    is_signed = bool(request.region)
    may_list = is_signed and aws.s3.can_list and permitted(aws, request, "s3:ListBucket", bucket_arn)
    if not may_list:
        raise not_authorized(request, "s3:ListBucket", bucket_arn)
    if version:
        raise AwsError(404, "NoSuchVersion", "The specified version does not exist.")
    raise AwsError(404, "NoSuchKey", "The specified key does not exist.")


def put_object(aws: Account, request: Request) -> Reply:
    bucket = request.params["Bucket"]
    key = request.params["Key"]
    bucket_arn = _open_bucket(aws, request)
    authorize(aws, request, f"{bucket_arn}/{key}")
    if "uploadId" in request.params:
        raise AwsError(501, "NotImplemented", "Multipart uploads are not simulated")
    encryption = request.http.headers.get("x-amz-server-side-encryption")
    if encryption != aws.s3.demanded_encryption.get(bucket, encryption):
        message = "User is not authorized to perform: s3:PutObject with an explicit deny in a resource-based policy"
        raise denied(request, message)

    content = request.http.body
    headers = dict(request.http.headers)
    encodings = headers.get("content-encoding", "").replace(",", " ").split()
    if "aws-chunked" in encodings:
        encodings.remove("aws-chunked")
        try:
            content, trailers = read_chunks(io.BytesIO(content))
        except ValueError:
            raise AwsError(400, "IncompleteBody", "The request body terminated unexpectedly") from None
        headers.update(trailers)

    _check_digests(content, headers)
    has_checksum = "content-md5" in headers or any(name.startswith("x-amz-checksum-") for name in headers)
    if bucket in aws.s3.locked and not has_checksum:
        message = "Content-MD5 OR x-amz-checksum- HTTP header is required for Put Object requests with Object Lock"
        raise AwsError(400, "InvalidRequest", message)

    stored = aws.s3.put(bucket, key, content, ",".join(encodings) or None)
    aws.timeline.note("s3", f"stored s3://{bucket}/{key} ({stored.size} bytes)")
    reply = Reply(headers={"ETag": stored.etag})
    if bucket in aws.s3.versioned:
        reply.headers["x-amz-version-id"] = stored.version
    return reply


def list_objects(aws: Account, request: Request) -> Reply:
    params = request.params
    if params.get("list-type") != "2":
        raise AwsError(501, "NotImplemented", "Of the bucket's operations, only ListObjectsV2 is simulated")
    _authorize_listing(aws, request)
    try:
        continue_after = bytes.fromhex(params.get("continuation-token", "")).decode()
        max_keys = int(params.get("max-keys", _DEFAULT_MAX_KEYS))
    except ValueError:
        raise invalid(request, "The continuation token or max-keys is incorrect") from None

    bucket = params["Bucket"]
    prefix = params.get("prefix", "")
    after = continue_after or params.get("start-after", "")
    is_common_prefix = _roll_up(aws.s3.keys(bucket, prefix, after), prefix, params.get("delimiter"))
    names = [name for name in is_common_prefix if name > after]
    page = names[: min(max_keys, aws.s3.page_size)]
    is_truncated = 0 < len(page) < len(names)

    contents = []
    common_prefixes = []
    for name in page:
        if is_common_prefix[name]:
            common_prefixes.append({"Prefix": _encode_name(request, name)})
            continue
        stored = aws.s3.find(bucket, name)
        if stored:
            contents.append(_describe_object(_encode_name(request, name), stored))

    listing = {
        "Name": bucket,
        "Prefix": _encode_name(request, prefix),
        "KeyCount": len(page),
        "MaxKeys": max_keys,
        "EncodingType": params.get("encoding-type"),
        "IsTruncated": is_truncated,
        "NextContinuationToken": page[-1].encode().hex() if is_truncated else None,
        "Contents": tuple(contents),
        "CommonPrefixes": tuple(common_prefixes),
    }
    return xml(200, "ListBucketResult", listing)


def _roll_up(keys: list[str], prefix: str, delimiter: str | None) -> dict[str, bool]:
    """Return a listing's entries in order, each with whether it is a common prefix of the keys below it."""
    entries = {}
    for key in keys:
        below_prefix = key.removeprefix(prefix)
        if delimiter and delimiter in below_prefix:
            folder, _, _ = below_prefix.partition(delimiter)
            entries[prefix + folder + delimiter] = True
        else:
            entries[key] = False
    return entries


def _encode_name(request: Request, name: str) -> str:
    if request.params.get("encoding-type") == "url":
        return quote_plus(name, safe="/")
    return name


def _describe_object(key: str, stored: Object) -> dict[str, object]:
    return {
        "Key": key,
        "LastModified": timestamp(stored.modified),
        "ETag": stored.etag,
        "Size": stored.size,
        "StorageClass": "STANDARD",
    }


def _bucket_region(aws: Account, request: Request) -> str:
    return aws.s3.regions.get(request.params["Bucket"], aws.instance.region)


def _open_bucket(aws: Account, request: Request) -> str:
    """Make the checks that come before IAM's, and return the bucket's ARN."""
    bucket = request.params["Bucket"]
    if not aws.s3.exists(bucket):
        raise AwsError(404, "NoSuchBucket", "The specified bucket does not exist")
    if len(request.params["Key"].encode()) > _LONGEST_KEY_BYTES:
        raise AwsError(400, "KeyTooLongError", "Your key is too long")

    region = _bucket_region(aws, request)
    is_anonymous = request.region is None
    if is_anonymous:
        is_public_read = bucket in aws.s3.public and request.call.action in ("GetObject", "HeadObject")
        if not is_public_read:
            raise denied(request, "Access Denied")
    elif request.region != region:
        message = f"The region '{request.region}' is wrong; expecting '{region}'"
        raise AwsError(400, "AuthorizationHeaderMalformed", message, {"x-amz-bucket-region": region})
    return f"arn:{aws.instance.partition}:s3:::{bucket}"


def _authorize_listing(aws: Account, request: Request) -> None:
    bucket_arn = _open_bucket(aws, request)
    context = {}
    if "prefix" in request.params:
        context["s3:prefix"] = request.params["prefix"]
    if aws.s3.can_list and permitted(aws, request, "s3:ListBucket", bucket_arn, context):
        return

    error = not_authorized(request, "s3:ListBucket", bucket_arn)
    # Reported: even a denial names the bucket's region.
    error.headers["x-amz-bucket-region"] = _bucket_region(aws, request)
    raise error


def _requested_span(header: str, size: int) -> range | None:
    """Read a Range header. None means the whole object, which S3 also sends for several ranges or a malformed one."""
    match = re.fullmatch(r"bytes=(\d*)-(\d*)", header)
    if not match:
        return None

    first, last = match.groups()
    if first and last:
        if int(last) < int(first):
            return None
        span = range(int(first), min(int(last) + 1, size))
    elif first:
        span = range(int(first), size)
    elif last:
        span = range(max(0, size - int(last)), size)
    else:
        return None

    if not span:
        # Reported: any range of an empty object gets this error too.
        raise AwsError(416, "InvalidRange", "The requested range is not satisfiable")
    return span


def _check_digests(content: bytes, headers: dict[str, str]) -> None:
    sha256 = hashlib.sha256(content)
    signed = headers.get("x-amz-content-sha256", "")
    if len(signed) == _SHA256_HEX_LENGTH and signed != sha256.hexdigest():
        raise AwsError(400, "XAmzContentSHA256Mismatch", "The provided 'x-amz-content-sha256' does not match.")
    digests = {
        "content-md5": hashlib.md5(content, usedforsecurity=False).digest(),
        "x-amz-checksum-crc32": zlib.crc32(content).to_bytes(4, "big"),
        "x-amz-checksum-sha256": sha256.digest(),
    }
    for name, digest in digests.items():
        if name in headers and headers[name] != base64.b64encode(digest).decode():
            raise AwsError(400, "BadDigest", f"The {name} you specified did not match what we received.")
