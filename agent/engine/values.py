"""What a run has learnt that must outlast a reboot: vars, captures, versions, and where its secrets are."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from agent.aws.known_secrets import hide_named_values, mask_stored_secrets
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

MASKING_SECONDS = 10


class Values:
    def __init__(self, run: Run, scope: Scope) -> None:
        self._run = run
        self._scope = scope
        self._captures: dict[str, tuple[Any, bool]] = {}  # Each value, and whether it is secret.
        self._last_items: dict[str, str] = {}  # The item that last added to each captured list.
        self._lock = threading.Lock()

        # This comes before the config is read, as its `env` may use a var. `restore` reports what goes wrong here.
        with contextlib.suppress(Unreadable, OSError):
            self._load()
        self._saved_lookups = self._lookups()

    def restore(self, deadline: Deadline) -> None:
        """Bring back what earlier boots have learnt. A later phase sees the launch's captures too."""
        store = self._run.store
        self._load()
        if store.phase not in (LAUNCH, RERUN):
            restore_captures(self._scope, Store(store.layout, LAUNCH))
        restore_captures(self._scope, store)
        mask_stored_secrets(self._scope.aws, store.layout, deadline.at_most(MASKING_SECONDS))

    def hide_literals(self, plan: Plan) -> None:
        """Mask the secrets that are written out in the config, or in the environment."""
        sources = self._scope.secret_sources
        sources.literals = literal_secrets(plan, self._run.request.vars)
        SECRETS.hide(sources.literals)

        # A step inherits what the userdata exported. The AWS keys are masked when they are used.
        inherited = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
        SECRETS.hide_named(inherited)

        # The request keeps the variables that steer the agent. A later process has no way to learn the others.
        stored = agent_environment(inherited)
        unstored = {name: value for name, value in inherited.items() if name not in stored}
        if any(named_secrets(unstored)):
            sources.has_sensitive = True

    def capture(self, values: Mapping[str, Any], secret: bool, item: str = "") -> None:
        """Set vars, and store them. With `item`, each value is added to a list."""
        for name, value in values.items():
            is_secret = secret or SECRETS.is_in(value)
            if item:
                value, was_secret = self._with_item(name, value, item)
                is_secret = is_secret or was_secret
            self._last_items[name] = item
            self._scope.set(name, value, is_secret)
            self._captures[name] = (value, is_secret)

        if values:
            self.save()
        self.note_secrets(sensitive=False)

    def note_secrets(self, *, sensitive: bool) -> None:
        """Store the lookups before a step acts, so that the guard knows what to mask, and a reboot finds the vars."""
        if sensitive:
            self._scope.secret_sources.has_sensitive = True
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

    def _load(self) -> None:
        store = self._run.store
        with _reporting_damage(store):
            saved = store.private("values")
            if not saved:
                return
            self._captures.update(saved["captures"])
            self._last_items.update(saved.get("last_items", {}))
            for name, version in saved["inputs"].items():
                self._scope.inputs.setdefault(name, version)
            self._scope.settled.update(saved.get("settled", {}))
            self._scope.secret_sources.restore(saved)

    def _with_item(self, name: str, value: Any, item: str) -> tuple[list[Any], bool]:
        """The captured list with that item's value at its end, and whether the list was secret before."""
        earlier, was_secret = self._captures.get(name, ([], False))
        if not isinstance(earlier, list):
            earlier = []
        if self._last_items.get(name) == item:  # A power cut has had the item done again.
            earlier = earlier[:-1]
        return [*earlier, value], was_secret

    def _lookups(self) -> dict[str, object]:
        return {"settled": dict(self._scope.settled), **self._scope.secret_sources.stored()}


def restore_captures(scope: Scope, store: Store) -> None:
    with _reporting_damage(store):
        saved = store.private("values")
        if not saved:
            return
        for name, (value, is_secret) in saved["captures"].items():
            scope.set(name, value, is_secret)


@contextlib.contextmanager
def _reporting_damage(store: Store) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        raise Unreadable(store.directory / "values.json") from error
