"""Lets a process mask the secrets that another one looked up.

Secrets are not stored, only where they are. So such a process reads them again.
"""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from agent.aws import parameters
from agent.aws.connection import Aws
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.host.layout import Layout
from agent.logs import log
from agent.promise.phases import PHASES
from agent.redaction import SECRETS, names
from agent.redaction.forms import encode, texts_in
from agent.state.formats import DAMAGE
from agent.state.store import Store, Unreadable


class SecretSources:
    """What another process needs to mask the secrets of a run."""

    def __init__(self) -> None:
        self.literals: list[str] = []  # These are written out in the config, which is stored anyway.
        self.has_sensitive = False  # A sensitive step, or the userdata, had secrets that cannot be read again.
        self.has_derived = False  # An expression has made a secret into something else.
        self._versions: dict[tuple[str, str], list[str]] = {}  # The versions that were read, by kind and name.
        self._keys: dict[str, list[str]] = {}  # The keys of each secret that was only ever read by key.
        self._lock = threading.Lock()

    def note(self, kind: str, name: str, versions: Sequence[str], keys: Sequence[str] | None) -> None:
        """Note that these versions were read: either these keys of them, or with None the whole."""
        with self._lock:
            is_new = (kind, name) not in self._versions
            earlier_versions = self._versions.get((kind, name), [])
            self._versions[kind, name] = sorted({*earlier_versions, *versions})
            if kind != "secret":
                return

            was_only_read_by_key = is_new or name in self._keys
            if keys is None:
                self._keys.pop(name, None)
            elif keys and was_only_read_by_key:
                earlier_keys = self._keys.get(name, [])
                self._keys[name] = sorted({*earlier_keys, *keys})

    def stored(self) -> dict[str, Any]:
        with self._lock:
            return {
                "secrets": list(self._versions),
                "versions": {f"{kind}:{name}": versions for (kind, name), versions in self._versions.items()},
                "keys": dict(self._keys),
                "literals": list(self.literals),
                "sensitive": self.has_sensitive,
                "derived": self.has_derived,
            }

    def restore(self, saved: Mapping[str, Any]) -> None:
        for kind, name in saved["secrets"]:
            key = f"{kind}:{name}"
            # The first release stored only the version that it read last.
            last_read = [saved["inputs"][key]] if key in saved["inputs"] else []
            versions = saved.get("versions", {}).get(key, last_read)
            keys = saved.get("keys", {}).get(name)
            self.note(kind, name, versions, keys)

        all_literals = [*self.literals, *saved.get("literals", ())]
        self.literals = list(dict.fromkeys(all_literals))
        if saved.get("sensitive"):
            self.has_sensitive = True
        if saved.get("derived"):
            self.has_derived = True

    def read_again(self, aws: Aws, deadline: Deadline) -> bool:
        """Mask each secret as it is now, and as it was when it was used. Tell whether all could be read.

        The old values matter because a program keeps using one after a rotation.
        """
        has_all = True
        for (kind, name), versions in self._versions.items():
            try:
                current = parameters.read(aws, kind, name, deadline)
                self._mask(kind, name, current.text)
                for version in versions:
                    if version != current.version:
                        earlier = parameters.read_version(aws, kind, name, version, deadline)
                        self._mask(kind, name, earlier.text)
            except AgentError as error:
                log.warning("secret_unreadable", error=error.message)
                has_all = False
        return has_all

    def _mask(self, kind: str, name: str, text: str) -> None:
        if kind == "secret" and name in self._keys:
            mask_keys(text, self._keys[name])
        else:
            SECRETS.add_document(text)


def mask_keys(text: str, keys: Iterable[str]) -> None:
    """Mask the whole secret, and only these of its fields. The others, such as a database's name, are in every log."""
    SECRETS.add(text, with_lines=False)
    with contextlib.suppress(ValueError, TypeError):
        fields = dict(json.loads(text))
        SECRETS.hide_named(fields)  # A password is a secret even if only the user's name was asked for.
        for key in keys:
            if key not in fields:
                continue
            value = fields[key]
            SECRETS.add(value if isinstance(value, str) else json.dumps(value))
            SECRETS.add_pieces(value)


def mask_stored_secrets(aws: Aws, layout: Layout, deadline: Deadline) -> None:
    """Mask the secrets of every stored run, as a step or a log may show a file that any of them filled."""
    sources = SecretSources()
    is_readable = True
    for phase in PHASES:
        try:
            saved = Store(layout, phase).private("values")
            if saved:
                sources.restore(saved)
                _mask_captures(saved["captures"])
                hide_named_values(saved)
        except (Unreadable, *DAMAGE):
            is_readable = False

    SECRETS.hide(sources.literals)
    has_read_all = sources.read_again(aws, deadline)
    has_all = has_read_all and is_readable and not sources.has_derived
    SECRETS.withholds_output = not has_all
    SECRETS.is_complete = has_all and not sources.has_sensitive


def hide_named_values(saved: Mapping[str, Any]) -> None:
    """Mask each capture, var and variable that is named as a secret, though nothing marked its source as one."""
    values = []
    for name, (value, _) in saved["captures"].items():
        if names.is_secret_name(name):
            values.append(value)
    for key, settled in saved.get("settled", {}).items():
        kind, _, name = key.partition(".")
        holds_only_a_name = kind == "vars" and names.may_name_a_secret(name)
        if names.is_secret_name(name) and not holds_only_a_name:
            values.append(settled.get("value"))

    SECRETS.hide(text for text in texts_in(values) if names.may_be_secret(encode(text)))


def _mask_captures(captures: Mapping[str, tuple[Any, bool]]) -> None:
    for value, is_secret in captures.values():
        if is_secret:
            SECRETS.add_value(value)
            SECRETS.add_documents(value)
