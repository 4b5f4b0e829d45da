"""How the inputs differ now from what this instance applied."""

from __future__ import annotations

from typing import NamedTuple

from agent.config.loader import Document
from agent.config.problems import ConfigError
from agent.config.sources import is_stream, read_document
from agent.deadline import Deadline
from agent.errors import AgentError, Missing
from agent.inputs.configs import Config, read_config
from agent.inputs.meaning import document_digest
from agent.inputs.names import Names
from agent.inputs.snapshot import Snapshot, take_snapshot
from agent.inputs.survey import ABSENT, Survey
from agent.tools.applied import Applied


class Change(NamedTuple):
    input: str
    change: str  # changed, added or removed
    detail: str = ""


class Drift:
    def __init__(self, applied: Applied, deadline: Deadline) -> None:
        self.changes: list[Change] = []
        self.unknown: list[str] = []
        self._applied, self._names = applied, applied.names(deadline)
        self._saved = {document.source: document for document in applied.documents.values()}
        self._edited: list[str] = []
        config = self._current_config(self._names)
        now = take_snapshot(config, Survey(config, self._names), self._names.scope)
        self.unknown += now.gaps
        if now.plan != applied.snapshot.plan:
            self._compare_documents(config)
        self._compare_versions(applied.snapshot, now)

    def _current_config(self, names: Names) -> Config:
        """One that cannot be used now is reported, and its saved copy shows which inputs to look at."""
        root = self._applied.documents[""]
        try:
            return read_config(self._applied.request.source or root.source, names, self._read)
        except ConfigError as error:
            self.changes += [Change(name, "changed", "the config is no longer valid") for name in self._edited]
            self.unknown.append(str(error.problems[0]))
        return read_config(root.source, names, self._saved_copy)

    def _saved_copy(self, source: str) -> Document:
        if document := self._saved.get(source.partition("#sha256=")[0]):
            return document
        raise AgentError("config_missing", f"{Document(source, '').name} was not part of the applied config")

    def _read(self, source: str) -> Document:
        if is_stream(source):
            return self._saved_copy(source)
        try:
            document = read_document(source, self._names.scope.aws, self._names.scope.deadline)
        except AgentError as error:
            if source.partition("#sha256=")[0] not in self._saved:
                raise
            saved = self._saved_copy(source)
            if isinstance(error, Missing):
                self.changes.append(Change(saved.name, "removed", "it no longer exists"))
            elif error.code in ("checksum_mismatch", "config_invalid"):
                self.changes.append(Change(saved.name, "changed", error.message))
            else:
                self.unknown.append("; ".join(filter(None, (error.message, error.hint))))
            return saved
        if document != self._saved.get(document.source):
            self._edited.append(document.name)
        return document

    def _compare_documents(self, config: Config) -> None:
        old = {document.name: document_digest(document) for document in self._saved.values()}
        new = {document.name: document_digest(document) for document in config.documents.values()}
        moved = [name for name in {**old, **new} if old.get(name) != new.get(name)] or [config.documents[""].name]
        for name in moved:
            change = "added" if name not in old else "changed" if name in new else "removed"
            self.changes.append(
                Change(name, change, "the config" if name == config.documents[""].name else "an include")
            )

    def _compare_versions(self, old: Snapshot, new: Snapshot) -> None:
        for key in sorted({*old.versions, *new.versions}):
            was, now = old.versions.get(key), new.versions.get(key)
            name = old.masked.get(key) or new.shown(key)
            if was and now:
                if was != now:
                    change = "added" if was == ABSENT else "removed" if now == ABSENT else "changed"
                    self.changes.append(Change(name, change, f"was {was}, is {now}"))
            elif key not in new.versions:
                if not new.gaps:
                    self.changes.append(Change(name, "removed", "the config no longer names it"))
            elif key not in old.versions and not old.gaps:
                self.changes.append(Change(name, "added", "the config names it now"))
            elif now:
                self.unknown.append(f"{name}: its version at the launch is not known")
