"""Finds how a config and its inputs differ now from what this instance applied."""

from __future__ import annotations

from typing import NamedTuple

from agent.config.loader import Document
from agent.config.problems import ConfigError
from agent.config.sources import is_stream, read_document
from agent.deadline import Deadline
from agent.errors import AgentError, Missing
from agent.inputs.configs import Config, read_config
from agent.inputs.meaning import document_digest
from agent.inputs.snapshot import Snapshot, take_snapshot
from agent.inputs.survey import ABSENT, Survey
from agent.tools.applied import Applied


class Change(NamedTuple):
    input: str
    change: str  # This is "changed", "added" or "removed".
    detail: str = ""


class Drift:
    """Making one does the comparison. What could not be compared is described in `unknown`."""

    def __init__(self, applied: Applied, deadline: Deadline) -> None:
        self.changes: list[Change] = []
        self.unknown: list[str] = []
        self._applied = applied
        self._names = applied.names(deadline)
        self._saved = {document.source: document for document in applied.documents.values()}
        self._edited: list[str] = []

        config = self._current_config()
        current = take_snapshot(config, Survey(config, self._names), self._names.scope)
        self.unknown += current.gaps
        if current.plan != applied.snapshot.plan:
            self._compare_documents(config)
        for key in sorted({*applied.snapshot.versions, *current.versions}):
            self._compare_input(key, applied.snapshot, current)

    def _current_config(self) -> Config:
        """A config that cannot be used now is reported, and then its saved copy shows which inputs to compare."""
        root = self._applied.documents[""]
        try:
            return read_config(self._applied.request.source or root.source, self._names, self._read_current)
        except ConfigError as error:
            self.changes += [Change(name, "changed", "the config is no longer valid") for name in self._edited]
            self.unknown.append(str(error.problems[0]))
        return read_config(root.source, self._names, self._saved_copy)

    def _saved_copy(self, source: str) -> Document:
        document = self._saved.get(_without_checksum(source))
        if not document:
            raise AgentError("config_missing", f"{Document(source, '').name} was not part of the applied config")
        return document

    def _read_current(self, source: str) -> Document:
        """Read a document as it is now. If that cannot be done, report why and return its saved copy."""
        if is_stream(source):
            return self._saved_copy(source)

        try:
            document = read_document(source, self._names.scope.aws, self._names.scope.deadline)
        except AgentError as error:
            if _without_checksum(source) not in self._saved:
                raise
            saved = self._saved_copy(source)
            self._report_unreadable(saved.name, error)
            return saved

        if document != self._saved.get(document.source):
            self._edited.append(document.name)
        return document

    def _report_unreadable(self, name: str, error: AgentError) -> None:
        if isinstance(error, Missing):
            self.changes.append(Change(name, "removed", "it no longer exists"))
        elif error.code in ("checksum_mismatch", "config_invalid"):
            self.changes.append(Change(name, "changed", error.message))
        elif error.hint:
            self.unknown.append(f"{error.message}; {error.hint}")
        else:
            self.unknown.append(error.message)

    def _compare_documents(self, config: Config) -> None:
        """The plan has changed, so name the documents that did. If none did, name the config itself."""
        root_name = config.documents[""].name
        old = {document.name: document_digest(document) for document in self._saved.values()}
        new = {document.name: document_digest(document) for document in config.documents.values()}
        differing = [name for name in old | new if old.get(name) != new.get(name)]

        for name in differing or [root_name]:
            change = _kind_of_change(existed=name in old, exists=name in new)
            detail = "the config" if name == root_name else "an include"
            self.changes.append(Change(name, change, detail))

    def _compare_input(self, key: str, old: Snapshot, new: Snapshot) -> None:
        name = old.masked.get(key) or new.shown(key)
        # A snapshot with gaps may lack an input that its config does name, so its absence shows nothing.
        if key not in new.versions:
            if not new.gaps:
                self.changes.append(Change(name, "removed", "the config no longer names it"))
            return
        if key not in old.versions and not old.gaps:
            self.changes.append(Change(name, "added", "the config names it now"))
            return

        old_version = old.versions.get(key)
        new_version = new.versions[key]
        if not new_version or new_version == old_version:
            return
        if not old_version:
            self.unknown.append(f"{name}: its version at the launch is not known")
            return
        change = _kind_of_change(existed=old_version != ABSENT, exists=new_version != ABSENT)
        self.changes.append(Change(name, change, f"was {old_version}, is {new_version}"))


def _kind_of_change(existed: bool, exists: bool) -> str:
    if not existed:
        return "added"
    if not exists:
        return "removed"
    return "changed"


def _without_checksum(source: str) -> str:
    return source.partition("#sha256=")[0]
