"""Reads AWS::CloudFormation::Authentication."""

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
    """An entry that cannot be used is only warned of: it may be one that no download needs."""
    credentials, checker = [], Checker()
    entries = checker.mapping(metadata, AUTHENTICATION)
    for name in names_in(entries):
        entry, position = _Entry(**checker.options(_Entry, entries, name)[1]), entries.key_positions[name]
        SECRETS.add_pieces([text for text in (entry.secretKey, entry.password) if not isinstance(text, Unknown)])
        keys = entry.accessKeyId and entry.secretKey and Keys(entry.accessKeyId, entry.secretKey)
        if entry.type.lower() == "s3" and (keys or entry.roleName):
            credentials.append(Credential(name, entry.buckets, signer=keys or entry.roleName))
        elif entry.type.lower() == "basic" and entry.username and entry.password:
            credentials.append(Credential(name, entry.uris, password=f"{entry.username}:{entry.password}"))
            if any("/" in uri for uri in entry.uris):
                checker.complain(
                    position, "uris: each is compared with a URL's host[:port], so one with / never matches"
                )
        elif not isinstance(entries[name], Unknown) and not isinstance(entry.type, Unknown):
            needs = "type: S3 with roleName, or with accessKeyId and secretKey; or type: basic, username and password"
            checker.complain(position, f'the authentication "{name}" is ignored: it needs {needs}')
    return credentials, [problem._replace(warning=True) for problem in checker.problems]
