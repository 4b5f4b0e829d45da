"""Downloads for `files` and `sources`, with the credentials that AWS::CloudFormation::Authentication gives."""

from __future__ import annotations

import base64
import functools
import gzip
import hashlib
import os
import re
import shutil
import tempfile
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import parse_qs, unquote_plus, urlsplit

from agent.aws.connection import Aws
from agent.aws.download import BLOCK_BYTES, Downloaded, download
from agent.aws.instance import Keys
from agent.aws.s3_names import Object
from agent.errors import AgentError, Denied, Missing, Transient
from agent.redaction import public_url
from agent.retry import retry
from agent.steps.action import Context

# An object that the same stack has just made may be missing at first, and a body may be damaged on its way.
SECOND_LOOK_SECONDS = 10
_S3_HOST = re.compile(
    r"(?:(?P<bucket>.+)\.)?s3(?:-external-1|(?P<fips>-fips)?(?:\.dualstack)?(?:[.-](?P<region>[a-z]+(?:-[a-z]+)+-\d+))?)"
    r"\.amazonaws\.com(?:\.cn)?"
)


class S3Object(NamedTuple):
    bucket: str
    key: str
    region: str  # empty if the host names none
    version: str


def s3_object(url: str) -> S3Object | None:
    parts = urlsplit(url)
    if not (host := _S3_HOST.fullmatch(parts.hostname or "")):
        return None
    bucket, key = host["bucket"], parts.path[1:]
    if not bucket:
        bucket, _, key = key.partition("/")
    region = host["region"] or ""
    if region and host["fips"]:
        region = f"fips-{region}"  # as botocore spells it
    return S3Object(bucket, unquote_plus(key), region, parse_qs(parts.query).get("versionId", [""])[0])


@dataclass(frozen=True)
class Credential:
    """One entry of AWS::CloudFormation::Authentication."""

    name: str
    places: tuple[str, ...]  # the buckets, or the hosts, that it is for
    signer: Keys | str = field(default="", repr=False)  # for S3: keys, or a role's name
    password: str = field(default="", repr=False)  # for basic: USER:PASSWORD


def choose(credentials: list[Credential], url: str, name: str = "") -> Credential | None:
    """By name; else by bucket, else by host. With no match a download is anonymous, whatever role there is."""
    found = s3_object(url)
    named = [entry for entry in credentials if entry.name == name]
    by_bucket = [entry for entry in credentials if entry.signer and found and found.bucket in entry.places]
    by_host = [entry for entry in credentials if entry.password and urlsplit(url).netloc in entry.places]
    return next(iter(named + by_bucket + by_host), None)


def fetch(url: str, credential: Credential | None, fd: int, context: Context) -> None:
    found, looking = s3_object(url), context.deadline.at_most(SECOND_LOOK_SECONDS)

    def attempt() -> None:
        try:
            got = _download(url, credential, fd, context)
        except Missing as error:
            raise Transient(error.code, error.message, error.hint) from error
        if found and not _matches_etag(got, fd):
            raise Transient("checksum_mismatch", f"{public_url(url)} does not match its ETag", "upload it again")
        if got.encoding == "gzip" and not found:
            _unzip(url, fd, context)

    try:
        retry(attempt, looking)
    except Denied as error:
        if found and not credential:
            error.hint = (
                "it was asked for without credentials: to use the instance's role, add an entry to "
                f"AWS::CloudFormation::Authentication with type: S3, roleName, and buckets: [{found.bucket}]"
            )
        raise
    context.progress = ""


def _download(url: str, credential: Credential | None, fd: int, context: Context) -> Downloaded:
    def progress(done: int, total: int) -> None:
        context.progress = f"{done >> 20} of {total >> 20} MiB" if total >> 20 else ""

    found, is_presigned = s3_object(url), "Signature=" in urlsplit(url).query
    if credential and credential.signer and found and not is_presigned:
        # A role means an instance, whose own region is the best first guess. S3 names the right one if it is not.
        region = found.region or ("us-east-1" if isinstance(credential.signer, Keys) else "")
        source = Object(found.bucket, found.key, found.version or None)
        return download(_connection(credential.signer, region), source, fd, context.deadline, progress=progress)
    headers = {}
    if credential and credential.password:
        headers["Authorization"] = f"Basic {base64.b64encode(credential.password.encode()).decode()}"
    return download(context.aws, url, fd, context.deadline, progress=progress, headers=headers)


def _unzip(url: str, fd: int, context: Context) -> None:
    """A server may compress what it sends though it was asked not to. AWS's helper stores the file itself."""
    with tempfile.TemporaryFile(dir=context.layout.state) as sent, open(fd, "r+b", closefd=False) as file:
        file.seek(0)
        shutil.copyfileobj(file, sent)
        sent.seek(0)
        file.seek(0)
        file.truncate()
        try:
            with gzip.open(sent) as content:
                while block := content.read(BLOCK_BYTES):
                    context.deadline.check()
                    file.write(block)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            message = f"{public_url(url)} was sent with Content-Encoding: gzip, but cannot be unzipped: {error}"
            raise AgentError("download_failed", message, "check the file's headers on its server") from error
        file.seek(0)


@functools.cache
def _connection(signer: Keys | str, region: str) -> Aws:
    return Aws(None, signer=signer, region=region)


def _matches_etag(got: Downloaded, fd: int) -> bool:
    """The ETag of a multipart upload, or of an object under KMS, is no MD5."""
    if got.encryption not in ("", "AES256") or not re.fullmatch("[0-9a-f]{32}", got.version):
        return True
    digest = hashlib.md5(usedforsecurity=False)
    for position in range(0, got.size, BLOCK_BYTES):
        digest.update(os.pread(fd, BLOCK_BYTES, position))
    return digest.hexdigest() == got.version


def url_problem(url: str) -> str:
    """Why this is no URL that a template may download, if it is not."""
    if url.startswith("s3://"):
        return "s3:// is not accepted here: write https://BUCKET.s3.REGION.amazonaws.com/KEY"
    try:
        parts = urlsplit(url)
        return "" if parts.scheme in ("http", "https") and parts.hostname else "must be an http:// or https:// URL"
    except ValueError:
        return "is not a valid URL"
