"""What a run has learnt that must outlast a reboot: captures, the versions that it read, and where its secrets are."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Mapping

from agent.aws import parameters
from agent.config.scope import Scope
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.promise.phases import LAUNCH, RERUN
from agent.redaction import SECRETS
from agent.state.formats import DAMAGE
from agent.state.run import Run
from agent.state.store import Store, Unreadable


class Values:
    def __init__(self, run: Run, scope: Scope) -> None:
        self._run, self._scope = run, scope
        self._captures: dict[str, tuple[str, bool]] = {}
        self._saved_secrets = 0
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
                    elif secret:
                        SECRETS.add(value)
                self._scope.secret_inputs += [
                    item for item in map(tuple, saved["secrets"]) if item not in self._scope.secret_inputs
                ]
                if store is own:
                    self._captures.update(saved["captures"])
                    self._scope.inputs.update(saved["inputs"])
            except DAMAGE as error:
                raise Unreadable(store.directory / "values.json") from error
        self._saved_secrets = len(self._scope.secret_inputs)
        self._relearn_secrets(deadline)

    def capture(self, values: Mapping[str, str], secret: bool) -> None:
        for name, value in values.items():
            secret = secret or SECRETS.mask(value) != value.encode("utf-8", "backslashreplace").decode()
            self._scope.set(name, value, secret)
            self._captures[name] = value, secret
        if values or len(self._scope.secret_inputs) > self._saved_secrets:
            self.save()

    def save(self) -> None:
        with self._lock:
            secrets = list(self._scope.secret_inputs)
            saved = {"captures": dict(self._captures), "inputs": dict(self._scope.inputs), "secrets": secrets}
            if any(saved.values()):
                self._run.save_private("values", saved)
            self._saved_secrets = len(secrets)

    def _relearn_secrets(self, deadline: Deadline) -> None:
        """A step may print a file that an earlier run filled. Secrets are not stored, so they are read again."""
        brief = deadline.at_most(10)
        for kind, name in self._scope.secret_inputs:
            read = parameters.read_secret if kind == "secret" else parameters.read_parameter
            with contextlib.suppress(AgentError):
                SECRETS.add_document(read(self._scope.aws, name, brief).text)
