"""The simulated instance: its identity, its tags and its role's keys."""

from __future__ import annotations

import base64
import hashlib
import json
import os
import time
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone

from .replies import timestamp
from .timeline import Timeline

# These are the partitions other than "aws", by the way that their regions' names begin.
_PARTITIONS = {
    "cn-": "aws-cn",
    "us-gov-": "aws-us-gov",
    "eusc-": "aws-eusc",
    "us-iso-": "aws-iso",
    "us-isob-": "aws-iso-b",
}
_DOMAINS = {
    "aws": "amazonaws.com",
    "aws-cn": "amazonaws.com.cn",
    "aws-us-gov": "amazonaws.com",
    "aws-eusc": "amazonaws.eu",
    "aws-iso": "c2s.ic.gov",
    "aws-iso-b": "sc2s.sgov.gov",
}
_KEY_LIFETIME_SECONDS = 6 * 3600.0
_SIGNATURE_BYTES = 128
_SECRET_KEY_BYTES = 30
_SESSION_TOKEN_BYTES = 120


@dataclass
class Keys:
    access_key: str
    secret_key: str
    token: str | None
    expires: float


def sign_document(document: bytes) -> bytes:
    """Return a stand-in for AWS's RSA signature, of the same size and likewise in several lines of base64."""
    signature = hashlib.shake_256(document).digest(_SIGNATURE_BYTES)
    return base64.encodebytes(signature).rstrip()


class Instance:
    def __init__(self, timeline: Timeline) -> None:
        self.id = "i-0123456789abcdef0"
        self.region = "us-east-1"
        self.account = "123456789012"
        self.type = "m7i.large"
        self.image = "ami-0123456789abcdef0"
        self.private_ip = "10.0.1.23"
        # On EC2, userdata runs no sooner than this after the launch.
        self.pending_time = datetime.now(timezone.utc) - timedelta(seconds=30)
        self.tags: dict[str, str] = {}
        self.tags_in_imds = True
        self.role: str | None = "web"
        self.user_data: bytes | None = None
        self.metadata: dict[str, str] = {}  # These paths below meta-data/ are added, or replace the usual ones.
        self.tokens: dict[str, float] = {}  # Each IMDS token has its expiry, by the monotonic clock.
        self.keys: list[Keys] = []  # These are all that were ever issued, and the last is current.
        self._zone: str | None = None
        self._timeline = timeline
        self.rotate_credentials()

    @property
    def zone(self) -> str:
        """The zone follows the region until it is set."""
        return self._zone or f"{self.region}a"

    @zone.setter
    def zone(self, zone: str) -> None:
        self._zone = zone

    @property
    def partition(self) -> str:
        for prefix, partition in _PARTITIONS.items():
            if self.region.startswith(prefix):
                return partition
        return "aws"

    @property
    def domain(self) -> str:
        return _DOMAINS[self.partition]

    def arn(self, service: str, resource: str) -> str:
        region = "" if service in ("iam", "sts") else self.region
        return f"arn:{self.partition}:{service}:{region}:{self.account}:{resource}"

    def document(self) -> bytes:
        fields = {
            "accountId": self.account,
            "architecture": "x86_64",
            "availabilityZone": self.zone,
            "billingProducts": None,
            "imageId": self.image,
            "instanceId": self.id,
            "instanceType": self.type,
            "pendingTime": timestamp(self.pending_time.timestamp()),
            "privateIp": self.private_ip,
            "region": self.region,
            "version": "2017-09-30",
        }
        # This is AWS's own spacing, so a client that parses and rewrites the document breaks the signature.
        return json.dumps(fields, indent=2, separators=(",", " : ")).encode()

    def current_keys(self) -> Keys:
        if self.keys[-1].expires <= time.time():
            self.rotate_credentials()
        return self.keys[-1]

    def rotate_credentials(self, lifetime: float = _KEY_LIFETIME_SECONDS) -> None:
        """Serve new keys. The old ones work until their own expiry."""
        access_key = f"SIMULATEDROLE{len(self.keys):07d}"
        secret_key = base64.b64encode(os.urandom(_SECRET_KEY_BYTES)).decode()
        token = base64.b64encode(os.urandom(_SESSION_TOKEN_BYTES)).decode()
        self.keys.append(Keys(access_key, secret_key, token, time.time() + lifetime))

    def expire_credentials(self) -> None:
        with self._timeline.lock:
            for keys in self.keys:
                keys.expires = 0.0
            self.rotate_credentials()
            self._timeline.note("instance", "the role's credentials expired")

    def expire_tokens(self) -> None:
        self.tokens.clear()

    def spot_notice(self, seconds: float = 120, action: str = "terminate") -> str:
        """Announce a Spot interruption, and return its time."""
        notice = {"action": action, "time": timestamp(time.time() + seconds)}
        with self._timeline.lock:
            self.metadata["spot/instance-action"] = json.dumps(notice)
            self.metadata["instance-life-cycle"] = "spot"
            self._timeline.note("instance", f"Spot notice: {action} in {seconds:g} s")
        return notice["time"]
