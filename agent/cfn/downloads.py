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
from agent.aws.download import download
from agent.aws.instance import Keys
from agent.aws.object_download import BLOCK_BYTES
from agent.aws.s3_names import Object
from agent.aws.transfer import Downloaded
from agent.errors import AgentError, Denied, Missing, Transient
from agent.redaction import public_url
from agent.retry import retry
from agent.steps.action import Context

# An object that the same stack has just made may be missing at first, and a body may be damaged on its way.
RETRY_SECONDS = 10
_MIB = 1024 * 1024
_S3_HOST = re.compile(
    r"(?:(?P<bucket>.+)\.)?"
    r"s3(?:-external-1|(?P<fips>-fips)?(?:\.dualstack)?(?:[.-](?P<region>[a-z]+(?:-[a-z]+)+-\d+))?)"
    r"\.amazonaws\.com(?:\.cn)?"
)


class S3Object(NamedTuple):
    bucket: str
    key: str
    region: str  # This is empty if the host names none.
    version: str


@dataclass(frozen=True)
class Credential:
    """One entry of AWS::CloudFormation::Authentication."""

    name: str
    places: tuple[str, ...]  # The buckets, or the hosts, that it is for.
    signer: Keys | str = field(default="", repr=False)  # An entry of type S3 has keys, or a role's name.
    password: str = field(default="", repr=False)  # An entry of type basic has USER:PASSWORD.


def s3_object(url: str) -> S3Object | None:
    """Return the object that an https:// URL names, if its host is one of S3's."""
    parts = urlsplit(url)
    host = _S3_HOST.fullmatch(parts.hostname or "")
    if not host:
        return None

    path = parts.path.removeprefix("/")
    if host["bucket"]:
        bucket = host["bucket"]
        key = path
    else:
        bucket, _, key = path.partition("/")

    region = host["region"] or ""
    if region and host["fips"]:
        region = f"fips-{region}"  # This is how botocore spells it.

    versions = parse_qs(parts.query).get("versionId", [""])
    return S3Object(bucket, unquote_plus(key), region, versions[0])


def url_problem(url: str) -> str:
    """Say why a template may not download this URL. Empty means that it may."""
    if url.startswith("s3://"):
        return "s3:// is not accepted here: write https://BUCKET.s3.REGION.amazonaws.com/KEY"
    try:
        parts = urlsplit(url)
    except ValueError:
        return "is not a valid URL"
    if parts.scheme not in ("http", "https") or not parts.hostname:
        return "must be an http:// or https:// URL"
    return ""


def choose_credential(credentials: list[Credential], url: str, name: str = "") -> Credential | None:
    """Choose by name, else by bucket, else by host. With no match a download is anonymous, whatever role there is."""
    for credential in credentials:
        if credential.name == name:
            return credential

    in_s3 = s3_object(url)
    for credential in credentials:
        if credential.signer and in_s3 and in_s3.bucket in credential.places:
            return credential

    host = urlsplit(url).netloc
    for credential in credentials:
        if credential.password and host in credential.places:
            return credential
    return None


def fetch(url: str, credential: Credential | None, fd: int, context: Context) -> None:
    in_s3 = s3_object(url)

    def attempt() -> None:
        try:
            downloaded = _download(url, credential, fd, context)
        except Missing as error:
            raise Transient(error.code, error.message, error.hint) from error

        if in_s3 and not _matches_etag(downloaded, fd):
            raise Transient("checksum_mismatch", f"{public_url(url)} does not match its ETag", "upload it again")
        if not in_s3 and downloaded.encoding == "gzip":
            _unzip_in_place(url, fd, context)

    try:
        retry(attempt, context.deadline.at_most(RETRY_SECONDS))
    except Denied as error:
        if in_s3 and not credential:
            error.hint = (
                "it was asked for without credentials: to use the instance's role, add an entry to "
                f"AWS::CloudFormation::Authentication with type: S3, roleName, and buckets: [{in_s3.bucket}]"
            )
        raise
    context.progress = ""


def _download(url: str, credential: Credential | None, fd: int, context: Context) -> Downloaded:
    def show_progress(done: int, total: int) -> None:
        context.progress = f"{done // _MIB} of {total // _MIB} MiB" if total >= _MIB else ""

    in_s3 = s3_object(url)
    signer = credential.signer if credential else ""
    is_presigned = "Signature=" in urlsplit(url).query
    if in_s3 and signer and not is_presigned:
        aws = _connection(signer, _region_to_try_first(in_s3, signer))
        source = Object(in_s3.bucket, in_s3.key, in_s3.version or None)
        return download(aws, source, fd, context.deadline, progress=show_progress)

    headers = {}
    if credential and credential.password:
        encoded = base64.b64encode(credential.password.encode()).decode()
        headers["Authorization"] = f"Basic {encoded}"
    return download(context.aws, url, fd, context.deadline, progress=show_progress, headers=headers)


def _region_to_try_first(in_s3: S3Object, signer: Keys | str) -> str:
    """S3 names the right region if this one is not."""
    if in_s3.region:
        return in_s3.region
    if isinstance(signer, Keys):
        return "us-east-1"
    # A role means that this is an instance. With no region given, the connection takes the instance's own.
    return ""


@functools.cache
def _connection(signer: Keys | str, region: str) -> Aws:
    return Aws(None, signer=signer, region=region)


def _unzip_in_place(url: str, fd: int, context: Context) -> None:
    """A server may compress what it sends though it was asked not to. AWS's helper stores the file itself."""
    with tempfile.TemporaryFile(dir=context.layout.state) as compressed, open(fd, "r+b", closefd=False) as file:
        file.seek(0)
        shutil.copyfileobj(file, compressed)
        compressed.seek(0)

        file.seek(0)
        file.truncate()
        try:
            with gzip.open(compressed) as content:
                while block := content.read(BLOCK_BYTES):
                    context.deadline.check()
                    file.write(block)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            message = f"{public_url(url)} was sent with Content-Encoding: gzip, but cannot be unzipped: {error}"
            raise AgentError("download_failed", message, "check the file's headers on its server") from error
        file.seek(0)


def _matches_etag(downloaded: Downloaded, fd: int) -> bool:
    """The ETag of a multipart upload, or of an object under KMS, is no MD5, and so cannot be checked."""
    is_under_kms = downloaded.encryption not in ("", "AES256")
    if is_under_kms or not re.fullmatch("[0-9a-f]{32}", downloaded.version):
        return True

    digest = hashlib.md5(usedforsecurity=False)
    for offset in range(0, downloaded.size, BLOCK_BYTES):
        digest.update(os.pread(fd, BLOCK_BYTES, offset))
    return digest.hexdigest() == downloaded.version
