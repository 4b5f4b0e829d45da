"""MinIO over TLS, on loopback. Unlike the stand-in, it can serve more than a client can take."""

import socket
import ssl
import subprocess
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import boto3.session
import certifi
import trustme
from botocore.config import Config
from harness import until

from agent.tools.simulator.auth import USER_KEYS

from .stand_in import BUCKET
from .trial import Link, Unfair
from .workloads import CACHE

REPOSITORY = Path(__file__).parents[1]
INSTALLER = REPOSITORY / "tests/peers/install-minio"
PROGRAM = REPOSITORY / ".cache/minio/bin/minio"
DATA = CACHE / "minio"


@contextmanager
def serving(*workloads):
    """Yield the link to a server that holds the objects of these workloads."""
    subprocess.run([INSTALLER], check=True)
    with TemporaryDirectory() as directory:
        home = Path(directory)
        bundle = _make_certificates(home)
        address = _spare_address()
        url = f"https://{address}"

        with _start(home, address) as server:
            try:
                until(lambda: _is_ready(server, url, bundle))
                _upload(workloads, url, bundle)
                variables = {
                    "AWS_ENDPOINT_URL_S3": url,
                    "AWS_CA_BUNDLE": bundle,
                    "AWS_ACCESS_KEY_ID": USER_KEYS.access_key,
                    "AWS_SECRET_ACCESS_KEY": USER_KEYS.secret_key,
                }
                yield Link(variables=tuple(variables.items()))
            finally:
                server.kill()


def _make_certificates(home):
    """Return the bundle that the clients are to trust. It has the public roots too, as reading those takes time."""
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_pem.write_to_path(home / "private.key")
    certificate.cert_chain_pems[0].write_to_path(home / "public.crt")

    bundle = home / "bundle.pem"
    public_roots = Path(certifi.where()).read_bytes()
    bundle.write_bytes(public_roots + authority.cert_pem.bytes())
    return str(bundle)


def _spare_address():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        _, port = spare.getsockname()
    return f"127.0.0.1:{port}"


def _start(home, address):
    variables = {
        "HOME": str(home),
        "PATH": "/usr/bin:/bin",
        # The stand-in knows these keys too, so they also do for the signals.
        "MINIO_ROOT_USER": USER_KEYS.access_key,
        "MINIO_ROOT_PASSWORD": USER_KEYS.secret_key,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_API_ODIRECT": "off",  # It then serves from the page cache, and leaves the disk to the contenders.
    }
    command = [PROGRAM, "server", "--quiet", "--address", address, "--certs-dir", home, DATA]
    return subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL)


def _is_ready(server, url, bundle):
    if server.poll() is not None:
        raise Unfair("MinIO did not start")

    no_proxy = urllib.request.ProxyHandler({})
    https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=bundle))
    try:
        with urllib.request.build_opener(no_proxy, https).open(f"{url}/minio/health/cluster", timeout=5):
            return True
    except OSError:
        return False


def _upload(workloads, url, bundle):
    """MinIO's folder is in the cache, so each object is uploaded once."""
    session = boto3.session.Session(USER_KEYS.access_key, USER_KEYS.secret_key, region_name="us-east-1")
    config = Config(proxies={}, request_checksum_calculation="when_required")
    client = session.client("s3", endpoint_url=url, verify=bundle, config=config)
    if not client.list_buckets()["Buckets"]:
        client.create_bucket(Bucket=BUCKET)

    for work in workloads:
        for key in work.keys:
            full_key = f"{work.name}/{key}"
            listing = client.list_objects_v2(Bucket=BUCKET, Prefix=full_key)
            if not listing["KeyCount"]:
                client.upload_file(str(work.folder / key), BUCKET, full_key)
