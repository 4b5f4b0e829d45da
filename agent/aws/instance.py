"""Who this instance is, and its role's credentials. Both are saved, so that signals outlast IMDS."""

from __future__ import annotations

import calendar
import contextlib
import json
import os
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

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
# Each is a key of the identity document, or a path in IMDS.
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
    "group": "",  # from neither
}


class Identity(NamedTuple):
    document: str  # exactly as IMDS gave it, for the signature covers it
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


class NoCredentials(Denied):
    def __init__(self, role: str = "") -> None:
        named = f' "{role}"' if role else ""
        super().__init__("no_credentials", f"the instance has no IAM role{named}", "attach an instance profile")


class Instance:
    def __init__(self, imds: Imds, saved_in: Path | None, signer: Keys | str = "") -> None:
        """`signer` is keys, or a role's name, to use in place of what would be found."""
        self._imds, self._saved_in, self._signer = imds, saved_in, signer
        self._identity: Identity | None = None
        self._keys: Keys | None = None
        self._next_refresh = 0.0
        self._refused = False
        self._refreshing = threading.Lock()

    def identity(self, deadline: Deadline, *, fresh: bool = False) -> Identity:
        """With `fresh`, a saved identity serves only if IMDS has gone."""
        if not self._identity:
            saved = self._load("identity", Identity)
            try:
                wait = deadline.at_most(3) if saved else deadline
                self._identity = self._fetch_identity(wait) if fresh or not saved else saved
            except AgentError:
                if not saved or is_disabled():
                    raise
                self._identity = saved
        assert self._identity
        return self._identity

    def known_region(self) -> str:
        identity = self._identity or self._load("identity", Identity)
        return identity.facts()["region"] if identity else ""

    def signed_identity(self, deadline: Deadline) -> Identity:
        if not self.identity(deadline).signature:
            self._identity = self._fetch_identity(deadline)
        return self.identity(deadline)

    def keys(self, deadline: Deadline) -> Keys:
        """Unlike botocore's, a failed refresh is no error while there are older keys to try."""
        if not self._refreshing.acquire(timeout=deadline.timeout(bounds.IMDS)):  # another thread waits for IMDS
            if self._keys:
                return self._keys
            raise Transient("imds_unreachable", "IMDS has not given the role's credentials yet")
        try:
            return self._current_keys(deadline)
        finally:
            self._refreshing.release()

    def _current_keys(self, deadline: Deadline) -> Keys:
        if isinstance(self._signer, Keys):
            return self._adopt(self._signer)
        access_key, secret_key, token = (os.environ.get(name) for name in KEY_VARIABLES)
        if access_key and secret_key and not self._signer:
            return self._adopt(Keys(access_key, secret_key, token))
        held = self._keys or self._load("credentials", Keys)
        if held and not self._is_due(held):
            return self._adopt(held)
        try:
            return self._adopt(self._fetch_keys(deadline.at_most(2) if held else deadline))
        except AgentError:
            if not held:
                raise
            return self._adopt(held)
        finally:
            self._next_refresh, self._refused = time.monotonic() + 10, False

    def distrust_keys(self) -> bool:
        """AWS refused them, whatever our clock says. Tells whether IMDS can give others."""
        self._refused = True
        return bool(self._keys and self._keys.expires)

    def _is_due(self, keys: Keys) -> bool:
        if keys.expires is None:
            return False
        expiring = keys.expires - time.time() < REFRESH_SECONDS
        return self._refused or (expiring and time.monotonic() >= self._next_refresh)

    def _adopt(self, keys: Keys) -> Keys:
        if keys != self._keys:
            SECRETS.add_pieces([value for value in keys[1:3] if value and len(value) >= 16])
            self._save("credentials", keys)
            self._keys = keys
        return keys

    def _fetch_identity(self, deadline: Deadline) -> Identity:
        identity = retry(lambda: self._fetch_document(deadline), deadline, longest=4, quiet=True)
        earlier = self._load("identity", Identity)
        if earlier and earlier.id != identity.id and self._saved_in:
            (self._saved_in / "credentials.json").unlink(missing_ok=True)
        with contextlib.suppress(AgentError):  # the role can still signal without it
            signature = self._imds.get("dynamic/instance-identity/signature", deadline.at_most(3))
            identity = identity._replace(signature=(signature or b"").decode("ascii", "ignore"))
        self._save("identity", identity)
        return identity

    def _fetch_document(self, deadline: Deadline) -> Identity:
        """Every instance has one, so a 404 means only that it is late."""
        body = self._imds.get("dynamic/instance-identity/document", deadline) or b""
        identity = Identity(body.decode("utf-8", "replace"), "")
        with contextlib.suppress(ValueError, AttributeError):
            if identity.facts().keys() >= {"id", "region"}:
                return identity
        raise Transient("imds_unreachable", "IMDS gave no identity document")

    def _fetch_keys(self, deadline: Deadline) -> Keys:
        if is_disabled():
            raise NoCredentials
        named = self._signer if isinstance(self._signer, str) else ""
        roles = [named] if named else (self._imds.text("iam/security-credentials/", deadline) or "").split()
        body = roles and self._imds.text(f"iam/security-credentials/{roles[0]}", deadline)
        try:
            fields = json.loads(body or "")
            expires = parse_time(fields.get("Expiration")) or time.time() + 3600
            return Keys(fields["AccessKeyId"], fields["SecretAccessKey"], fields["Token"], expires)
        except (ValueError, KeyError, AttributeError):
            raise NoCredentials(named) from None

    def _save(self, name: str, value: Identity | Keys) -> None:
        if self._saved_in:
            with contextlib.suppress(OSError):
                write_file(self._saved_in / f"{name}.json", json.dumps(value).encode(), 0o600, sync=False)

    def _load(self, name: str, kind: Any) -> Any:
        with contextlib.suppress(OSError, ValueError, TypeError):
            if self._saved_in and isinstance(
                fields := json.loads((self._saved_in / f"{name}.json").read_bytes()), list
            ):
                return kind(*fields)
        return None


def read_notice(imds: Imds, deadline: Deadline, *, with_spot: bool) -> tuple[str, str]:
    """The group's target state, and the time of a Spot interruption. Each is empty if IMDS has none."""
    target = imds.text("autoscaling/target-lifecycle-state", deadline, quiet=True) or ""
    spot = imds.text("spot/instance-action", deadline, quiet=True) if with_spot else None
    try:
        return target.strip(), str(json.loads(spot)["time"]) if spot else ""
    except (ValueError, KeyError, TypeError):
        raise Transient("imds_unreachable", "IMDS gave a Spot notice with no time") from None


def parse_time(text: object) -> float | None:
    try:
        return calendar.timegm(time.strptime(str(text)[:19], "%Y-%m-%dT%H:%M:%S"))
    except ValueError:
        return None
