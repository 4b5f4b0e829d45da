"""What a run has learnt that must outlast a reboot: vars, captures, versions, and where its secrets are."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Mapping
from typing import Any

from agent.aws.known_secrets import hide_named_values, relearn
from agent.config.literals import literal_secrets
from agent.config.plan import Plan
from agent.config.scope import Scope
from agent.deadline import Deadline
from agent.promise.phases import LAUNCH, RERUN
from agent.redaction import SECRETS
from agent.redaction.registry import named_secrets
from agent.state.formats import DAMAGE
from agent.state.request import KEY_VARIABLES, agent_environment
from agent.state.run import Run
from agent.state.store import Store, Unreadable

RELEARN_SECONDS = 10


class Values:
    def __init__(self, run: Run, scope: Scope) -> None:
        self._run, self._scope = run, scope
        self._captures: dict[str, tuple[Any, bool]] = {}
        self._last_items: dict[str, str] = {}
        self._lock = threading.Lock()
        # Before the config is read, as its `env` may use a var. What goes wrong here is reported by `restore`.
        with contextlib.suppress(Unreadable, OSError):
            self._load()
        self._saved_lookups = self._lookups()

    def _load(self) -> None:
        store = self._run.store
        try:
            if saved := store.private("values"):
                self._captures.update(saved["captures"])
                self._last_items.update(saved.get("last_items", {}))
                self._scope.inputs.update({**saved["inputs"], **self._scope.inputs})
                self._scope.settled.update(saved.get("settled", {}))
                self._scope.secret_sources.restore(saved)
        except DAMAGE as error:
            raise Unreadable(store.directory / "values.json") from error

    def restore(self, deadline: Deadline) -> None:
        """A later phase sees the launch's captures too."""
        self._load()
        own = self._run.store
        for store in (own,) if own.phase in (LAUNCH, RERUN) else (Store(own.layout, LAUNCH), own):
            try:
                saved = store.private("values") or {"captures": {}}
                for name, (value, secret) in saved["captures"].items():
                    self._scope.set(name, value, secret)
            except DAMAGE as error:
                raise Unreadable(store.directory / "values.json") from error
        relearn(self._scope.aws, own.layout, deadline.at_most(RELEARN_SECONDS))

    def hide_literals(self, plan: Plan) -> None:
        self._scope.secret_sources.literals = literal_secrets(plan, self._run.request.vars)
        SECRETS.hide(self._scope.secret_sources.literals)
        # A step inherits what the userdata exported. The AWS keys are masked when they are used.
        inherited = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
        SECRETS.hide_named(inherited)
        # The request keeps those that steer the agent. A later process has no way to learn the others.
        stored = agent_environment(inherited)
        unstored = {name: value for name, value in inherited.items() if name not in stored}
        self._scope.secret_sources.has_sensitive |= any(named_secrets(unstored))

    def capture(self, values: Mapping[str, Any], secret: bool, item: str = "") -> None:
        """Each `item` of a step adds to a list: once, even if a power cut has it done again."""
        for name, value in values.items():
            is_secret = secret or SECRETS.is_in(value)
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
        """Before a step acts: so that the guard knows what to mask, and a reboot finds the vars that were used."""
        self._scope.secret_sources.has_sensitive |= sensitive
        if self._lookups() != self._saved_lookups:
            self.save()

    def save(self) -> None:
        with self._lock:
            lookups = self._lookups()
            saved = {
                "captures": dict(self._captures),
                "last_items": dict(self._last_items),
                "inputs": dict(self._scope.inputs),
                **lookups,
            }
            hide_named_values(saved)
            if any(saved.values()):
                self._run.save_private("values", saved)
            self._saved_lookups = lookups

    def _lookups(self) -> dict[str, object]:
        return {"settled": dict(self._scope.settled), **self._scope.secret_sources.stored()}
