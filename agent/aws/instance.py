"""Who this instance is, and its role's credentials. Both are saved, so that signals outlast IMDS."""

from __future__ import annotations

import calendar
import contextlib
import json
import os
import threading
import time
from pathlib import Path
from typing import NamedTuple, TypeVar

from agent.aws.imds import Imds, is_disabled
from agent.deadline import Deadline
from agent.errors import AgentError, Denied, Transient
from agent.host.durable import write_file
from agent.promise import bounds
from agent.redaction import SECRETS
from agent.retry import retry
from agent.state.request import KEY_VARIABLES

# IMDS has the next credentials at least five minutes before the old ones expire.
REFRESH_SECONDS = 300
REFRESH_PAUSE_SECONDS = 10  # IMDS is asked no more often than this for keys that are about to expire.
ASSUMED_KEY_LIFE_SECONDS = 3600  # This is for keys that come with no time of expiry.
# IMDS gets only this long when we can do without its answer.
OPTIONAL_IDENTITY_SECONDS = 3
OPTIONAL_KEYS_SECONDS = 2
SHORTEST_MASKED_KEY = 16
# Each fact comes from a key of the identity document, or from a path in IMDS.
INSTANCE_FACTS = {
    "id": "instanceId",
    "region": "region",
    "zone": "availabilityZone",
    "type": "instanceType",
    "account": "accountId",
    "private_ip": "privateIp",
    "image": "imageId",
    "architecture": "architecture",
    "public_ip": "/public-ipv4",
    "ipv6": "/ipv6",
    "hostname": "/local-hostname",
    "zone_id": "/placement/availability-zone-id",
    "partition": "/services/partition",
    "life_cycle": "/instance-life-cycle",
    "group": "",  # The Auto Scaling group's name is looked up separately.
}


class Identity(NamedTuple):
    document: str  # It is exactly as IMDS gave it, for the signature covers it.
    signature: str

    def facts(self) -> dict[str, str]:
        fields = json.loads(self.document)
        return {name: str(fields[key]) for name, key in INSTANCE_FACTS.items() if fields.get(key)}

    @property
    def id(self) -> str:
        return self.facts()["id"]

    @property
    def pending_time(self) -> float | None:
        return parse_time(json.loads(self.document).get("pendingTime"))


class Keys(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None = None
    expires: float | None = None


_Saved = TypeVar("_Saved", Identity, Keys)


class NoCredentials(Denied):
    def __init__(self, role: str = "") -> None:
        named = f' "{role}"' if role else ""
        super().__init__("no_credentials", f"the instance has no IAM role{named}", "attach an instance profile")


class Instance:
    def __init__(self, imds: Imds, saved_in: Path | None, signer: Keys | str = "") -> None:
        """`signer` overrides the default credentials, with either keys or the name of an IAM role."""
        self._imds = imds
        self._saved_in = saved_in
        self._signer = signer
        self._identity: Identity | None = None
        self._keys: Keys | None = None
        self._next_refresh = 0.0
        self._were_keys_refused = False
        self._refreshing = threading.Lock()

    def identity(self, deadline: Deadline, *, fresh: bool = False) -> Identity:
        """Return the instance's identity. With `fresh`, a saved one serves only if IMDS has gone."""
        if not self._identity:
            self._identity = self._saved_or_fetched_identity(deadline, fresh)
        return self._identity

    def _saved_or_fetched_identity(self, deadline: Deadline, fresh: bool) -> Identity:
        saved = self._load("identity", Identity)
        if not saved:
            return self._fetch_identity(deadline)
        if not fresh:
            return saved

        try:
            return self._fetch_identity(deadline.at_most(OPTIONAL_IDENTITY_SECONDS))
        except AgentError:
            if is_disabled():
                raise
            return saved

    def known_region(self) -> str:
        """Return the region if it is known without asking IMDS, and otherwise nothing."""
        identity = self._identity or self._load("identity", Identity)
        return identity.facts()["region"] if identity else ""

    def signed_identity(self, deadline: Deadline) -> Identity:
        if not self.identity(deadline).signature:
            self._identity = self._fetch_identity(deadline)
        return self.identity(deadline)

    def keys(self, deadline: Deadline) -> Keys:
        """Return keys to sign with. Unlike in botocore, a failed refresh is no error while there are older ones."""
        has_lock = self._refreshing.acquire(timeout=deadline.timeout(bounds.IMDS))
        if not has_lock:
            # Another thread is still waiting for IMDS.
            if self._keys:
                return self._keys
            raise Transient("imds_unreachable", "IMDS has not given the role's credentials yet")

        try:
            keys = self._given_keys() or self._role_keys(deadline)
            self._adopt(keys)
            return keys
        finally:
            self._refreshing.release()

    def distrust_keys(self) -> bool:
        """Note that AWS has refused the keys, whatever our clock says. Tell whether IMDS can give others."""
        self._were_keys_refused = True
        return bool(self._keys and self._keys.expires)

    def _given_keys(self) -> Keys | None:
        """Return the keys that the caller or the environment gave, if no role is to be used."""
        if isinstance(self._signer, Keys):
            return self._signer
        if self._signer:
            return None

        access_key, secret_key, token = (os.environ.get(name) for name in KEY_VARIABLES)
        if access_key and secret_key:
            return Keys(access_key, secret_key, token)
        return None

    def _role_keys(self, deadline: Deadline) -> Keys:
        old_keys = self._keys or self._load("credentials", Keys)
        if old_keys and not self._needs_refresh(old_keys):
            return old_keys

        if old_keys:
            deadline = deadline.at_most(OPTIONAL_KEYS_SECONDS)
        try:
            return self._fetch_keys(deadline)
        except AgentError:
            if not old_keys:
                raise
            return old_keys
        finally:
            self._next_refresh = time.monotonic() + REFRESH_PAUSE_SECONDS
            self._were_keys_refused = False

    def _needs_refresh(self, keys: Keys) -> bool:
        if keys.expires is None:
            return False
        if self._were_keys_refused:
            return True
        is_expiring = keys.expires - time.time() < REFRESH_SECONDS
        return is_expiring and time.monotonic() >= self._next_refresh

    def _adopt(self, keys: Keys) -> None:
        """Mask and save keys that are new."""
        if keys == self._keys:
            return
        secrets = [text for text in (keys.secret_key, keys.token) if text and len(text) >= SHORTEST_MASKED_KEY]
        SECRETS.add_pieces(secrets)
        self._save("credentials", keys)
        self._keys = keys

    def _fetch_identity(self, deadline: Deadline) -> Identity:
        identity = retry(lambda: self._fetch_document(deadline), deadline, longest=4, quiet=True)

        earlier = self._load("identity", Identity)
        is_another_instance = earlier is not None and earlier.id != identity.id
        if is_another_instance and self._saved_in:
            (self._saved_in / "credentials.json").unlink(missing_ok=True)

        identity = identity._replace(signature=self._fetch_signature(deadline))
        self._save("identity", identity)
        return identity

    def _fetch_document(self, deadline: Deadline) -> Identity:
        """Every instance has an identity document, so a 404 means only that it is late."""
        body = self._imds.get("dynamic/instance-identity/document", deadline) or b""
        identity = Identity(body.decode("utf-8", "replace"), signature="")
        with contextlib.suppress(ValueError, AttributeError):
            facts = identity.facts()
            if "id" in facts and "region" in facts:
                return identity
        raise Transient("imds_unreachable", "IMDS gave no identity document")

    def _fetch_signature(self, deadline: Deadline) -> str:
        """Return the document's signature, or nothing: the role can still signal without it."""
        try:
            body = self._imds.get("dynamic/instance-identity/signature", deadline.at_most(OPTIONAL_IDENTITY_SECONDS))
        except AgentError:
            return ""
        return body.decode("ascii", "ignore") if body else ""

    def _fetch_keys(self, deadline: Deadline) -> Keys:
        if is_disabled():
            raise NoCredentials
        named_role = self._signer if isinstance(self._signer, str) else ""
        role = named_role or self._fetch_role_name(deadline)
        if not role:
            raise NoCredentials from None

        body = self._imds.text(f"iam/security-credentials/{role}", deadline) or ""
        try:
            fields = json.loads(body)
            expires = parse_time(fields.get("Expiration")) or time.time() + ASSUMED_KEY_LIFE_SECONDS
            return Keys(fields["AccessKeyId"], fields["SecretAccessKey"], fields["Token"], expires)
        except (ValueError, KeyError, AttributeError):
            raise NoCredentials(named_role) from None

    def _fetch_role_name(self, deadline: Deadline) -> str:
        listing = self._imds.text("iam/security-credentials/", deadline) or ""
        roles = listing.split()
        return roles[0] if roles else ""

    def _save(self, name: str, value: Identity | Keys) -> None:
        if not self._saved_in:
            return
        with contextlib.suppress(OSError):
            write_file(self._saved_in / f"{name}.json", json.dumps(value).encode(), 0o600, sync=False)

    def _load(self, name: str, saved_type: type[_Saved]) -> _Saved | None:
        if not self._saved_in:
            return None
        with contextlib.suppress(OSError, ValueError, TypeError):
            fields = json.loads((self._saved_in / f"{name}.json").read_bytes())
            if isinstance(fields, list):
                return saved_type(*fields)
        return None


def read_notice(imds: Imds, deadline: Deadline, *, with_spot: bool) -> tuple[str, str]:
    """Return the group's target state, and the time of a Spot interruption. Each is empty if IMDS has none."""
    target = imds.text("autoscaling/target-lifecycle-state", deadline, quiet=True) or ""
    spot_time = _read_spot_notice(imds, "time", deadline) if with_spot else ""
    return target.strip(), spot_time


def read_spot_action(imds: Imds, deadline: Deadline) -> str:
    """Return terminate, stop or hibernate; or "" if there is no Spot notice."""
    return _read_spot_notice(imds, "action", deadline)


def is_spot(imds: Imds, deadline: Deadline) -> bool:
    return imds.text("instance-life-cycle", deadline, quiet=True) == "spot"


def _read_spot_notice(imds: Imds, field: str, deadline: Deadline) -> str:
    notice = imds.text("spot/instance-action", deadline, quiet=True)
    if not notice:
        return ""
    try:
        return str(json.loads(notice)[field])
    except (ValueError, KeyError, TypeError):
        raise Transient("imds_unreachable", f"IMDS gave a Spot notice with no {field}") from None


def parse_time(text: object) -> float | None:
    """Parse a time in UTC as IMDS writes it, such as 2026-01-31T12:00:00Z, to the whole second."""
    to_the_second = str(text)[: len("YYYY-MM-DDThh:mm:ss")]
    try:
        return calendar.timegm(time.strptime(to_the_second, "%Y-%m-%dT%H:%M:%S"))
    except ValueError:
        return None
