"""What a run has learnt that must outlast a reboot: captures, the versions that it read, and where its secrets are."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

from agent.aws.known_secrets import relearn
from agent.config.scope import Scope
from agent.deadline import Deadline
from agent.promise.phases import LAUNCH, RERUN
from agent.redaction import SECRETS
from agent.state.formats import DAMAGE
from agent.state.run import Run
from agent.state.store import Store, Unreadable
from agent.steps.options import as_text


class Values:
    def __init__(self, run: Run, scope: Scope) -> None:
        self._run, self._scope = run, scope
        self._captures: dict[str, tuple[Any, bool]] = {}
        self._last_items: dict[str, str] = {}
        self._has_sensitive = False
        self._saved_secrets: object = self._secrets()
        self._lock = threading.Lock()

    def restore(self, deadline: Deadline) -> None:
        """A later phase sees the launch's captures too."""
        own = self._run.store
        for store in (Store(own.layout, LAUNCH), own) if own.phase != LAUNCH else (own,):
            try:
                saved = store.private("values") or {"captures": {}, "inputs": {}, "secrets": []}
                for name, (value, secret) in saved["captures"].items():
                    if store is own or own.phase != RERUN:
                        self._scope.set(name, value, secret)
                    if secret:
                        SECRETS.add_value(value)
                        SECRETS.add_documents(value)
                for kind, name in saved["secrets"]:
                    self._scope.note_secret_input(kind, name, saved.get("keys", {}).get(name))
                self._has_sensitive |= bool(saved.get("sensitive"))
                if store is own:
                    self._captures.update(saved["captures"])
                    self._last_items.update(saved.get("last_items", {}))
                    self._scope.inputs.update(saved["inputs"])
            except DAMAGE as error:
                raise Unreadable(store.directory / "values.json") from error
        # A step may print a file that an earlier run filled.
        has_all = relearn(self._scope.aws, self._scope.secret_inputs, self._scope.secret_keys, deadline.at_most(10))
        SECRETS.is_complete = has_all and not self._has_sensitive  # such a step's values are nowhere to be read

    def capture(self, values: Mapping[str, Any], secret: bool, item: str = "") -> None:
        """Each `item` of a step adds to a list: once, even if a power cut has it done again."""
        for name, value in values.items():
            text, is_secret = as_text(value), secret
            is_secret |= SECRETS.mask(text) != text.encode("utf-8", "backslashreplace").decode()
            is_again, self._last_items[name] = self._last_items.get(name) == item, item
            if item:
                earlier, was_secret = self._captures.get(name, ([], False))
                value = [*(earlier[: len(earlier) - is_again] if isinstance(earlier, list) else ()), value]
                is_secret |= was_secret
            self._scope.set(name, value, is_secret)
            self._captures[name] = value, is_secret
        if values:
            self.save()
        self.note_secrets(sensitive=False)

    def note_secrets(self, *, sensitive: bool) -> None:
        """Before a step can print them, so that the guard knows what to mask if the runner dies."""
        self._has_sensitive |= sensitive
        if self._secrets() != self._saved_secrets:
            self.save()

    def save(self) -> None:
        with self._lock:
            secrets = self._secrets()
            saved = {
                "captures": dict(self._captures),
                "last_items": dict(self._last_items),
                "inputs": dict(self._scope.inputs),
                **secrets,
            }
            if any(saved.values()):
                self._run.save_private("values", saved)
            self._saved_secrets = secrets

    def _secrets(self) -> dict[str, object]:
        scope = self._scope
        return {"secrets": list(scope.secret_inputs), "keys": dict(scope.secret_keys), "sensitive": self._has_sensitive}
