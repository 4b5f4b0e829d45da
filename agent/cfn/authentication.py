"""Reads the credentials in AWS::CloudFormation::Authentication."""

from __future__ import annotations

from dataclasses import dataclass

from agent.aws.instance import Keys
from agent.cfn.checks import Checker, names_in
from agent.cfn.downloads import Credential
from agent.cfn.metadata import AUTHENTICATION
from agent.cfn.values import NAMES, TEXT, Unknown, key
from agent.config.problems import Problem
from agent.config.reader import Map
from agent.redaction import SECRETS

_REQUIRED_KEYS = "type: S3 with roleName, or with accessKeyId and secretKey; or type: basic, username and password"


@dataclass(frozen=True)
class _Entry:
    type: str = key(TEXT, "")
    accessKeyId: str = key(TEXT, "")
    secretKey: str = key(TEXT, "")
    roleName: str = key(TEXT, "")
    buckets: tuple[str, ...] = key(NAMES, ())
    username: str = key(TEXT, "")
    password: str = key(TEXT, "")
    uris: tuple[str, ...] = key(NAMES, ())


def read_credentials(metadata: Map) -> tuple[list[Credential], list[Problem]]:
    """Every problem here is only a warning, as the entry may be one that no download needs."""
    checker = Checker()
    entries = checker.mapping(metadata, AUTHENTICATION)

    credentials = []
    for name in names_in(entries):
        entry = _Entry(**checker.options(_Entry, entries, name).converted)
        position = entries.key_positions[name]
        SECRETS.add_pieces([text for text in (entry.secretKey, entry.password) if not isinstance(text, Unknown)])

        credential = _credential_of(name, entry)
        if credential is None:
            is_unknown = isinstance(entries[name], Unknown) or isinstance(entry.type, Unknown)
            if not is_unknown:
                checker.complain(position, f'the authentication "{name}" is ignored: it needs {_REQUIRED_KEYS}')
            continue

        credentials.append(credential)
        if credential.password and any("/" in uri for uri in entry.uris):
            checker.complain(position, "uris: each is compared with a URL's host[:port], so one with / never matches")

    warnings = [problem._replace(warning=True) for problem in checker.problems]
    return credentials, warnings


def _credential_of(name: str, entry: _Entry) -> Credential | None:
    kind = entry.type.lower()
    if kind == "s3" and entry.accessKeyId and entry.secretKey:
        return Credential(name, entry.buckets, signer=Keys(entry.accessKeyId, entry.secretKey))
    if kind == "s3" and entry.roleName:
        return Credential(name, entry.buckets, signer=entry.roleName)
    if kind == "basic" and entry.username and entry.password:
        return Credential(name, entry.uris, password=f"{entry.username}:{entry.password}")
    return None
