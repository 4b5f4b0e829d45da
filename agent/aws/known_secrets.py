"""Secrets are not stored, only where they are. A process that did not look them up reads them again, to mask them."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence

from agent.aws import parameters
from agent.aws.connection import Aws
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.redaction import SECRETS


def mask_keys(text: str, keys: Iterable[str]) -> None:
    """The whole, and only these of its fields: the others, such as a database's name, are in every log."""
    SECRETS.add(text, with_lines=False)
    with contextlib.suppress(ValueError, TypeError):
        fields = dict(json.loads(text))
        for value in (fields[key] for key in keys if key in fields):
            SECRETS.add(value if isinstance(value, str) else json.dumps(value))
            SECRETS.add_pieces(value)


def relearn(aws: Aws, inputs: Iterable[Sequence[str]], keys: Mapping[str, Sequence[str]], deadline: Deadline) -> bool:
    """`keys` has the secrets that were read only by key. Tells whether all could be read."""
    has_all = True
    for kind, name in inputs:
        read = parameters.read_secret if kind == "secret" else parameters.read_parameter
        try:
            text = read(aws, name, deadline).text
        except AgentError:
            has_all = False
            continue
        if kind == "secret" and name in keys:
            mask_keys(text, keys[name])
        else:
            SECRETS.add_document(text)
    return has_all
