"""Reads, from the stored runs, which config this instance last applied and with which inputs."""

from __future__ import annotations

from typing import Any, NamedTuple

from agent.aws.connection import Aws
from agent.config.loader import Document
from agent.config.scope import Scope
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.host.identity import firmware_id
from agent.host.layout import Layout
from agent.inputs.names import Names
from agent.inputs.snapshot import Snapshot
from agent.promise.phases import LAUNCH, ON_BOOT, ON_SERVICE, RERUN
from agent.promise.record import RUNNING, SUCCEEDED, Record
from agent.promise.standing import is_foreign
from agent.state.formats import DAMAGE
from agent.state.request import Request
from agent.state.store import Store, Unreadable, all_records


class Applied(NamedTuple):
    request: Request
    documents: dict[str, Document]
    captures: dict[str, Any]
    snapshot: Snapshot

    def names(self, deadline: Deadline) -> Names:
        scope = Scope(Aws(None), self.request.vars, deadline)
        for name, (value, secret) in self.captures.items():
            scope.set(name, value, secret)
        return Names(scope)


def last_applied(layout: Layout) -> Applied:
    """Return what the launch applied, or what `run --again` did if that has succeeded since."""
    own_id = firmware_id(layout)
    records = {phase: record for phase, record in all_records(layout).items() if not is_foreign(record, own_id)}
    record = _last_whole_run(layout, records)

    store = Store(layout, record.phase)
    request = store.request()
    saved_inputs = store.private("inputs")
    if request and request.init:
        raise AgentError("not_applied", "this instance ran a stack's metadata, not a config", "cfn-hup follows that")
    had_config = bool(saved_inputs or record.config)
    if request and request.after_cloud_init and not had_config:
        raise AgentError("not_applied", "this instance ran only its userdata, and no config")
    if not request or not saved_inputs:
        hint = "if the run has just ended, try again; `bootstrap-agent run --again` applies the config anew"
        raise AgentError("not_applied", "the run kept no record of its inputs", hint)

    try:
        snapshot = Snapshot(**saved_inputs)
        values = store.private("values") or {"inputs": {}, "captures": {}}
        captures = dict(values["captures"])
        if record.phase == LAUNCH:
            # Where the launch only noted an input's version, a later phase may since have read the input itself.
            for later in _values_of_later_phases(layout, records):
                for key, version in later["inputs"].items():
                    if key not in values["inputs"]:
                        snapshot.versions[key] = version
                captures = {**later["captures"], **captures}

        saved_documents = store.private("config") or Store(layout, LAUNCH).private("config")
        documents = {key: Document(*fields) for key, fields in saved_documents.items()}
    except DAMAGE as error:
        raise Unreadable(store.directory / "inputs.json") from error
    return Applied(request, documents, captures, snapshot)


def _last_whole_run(layout: Layout, records: dict[str, Record]) -> Record:
    """Return the last run that applied the whole config, or raise an error that says why there is none."""
    rerun = records.get(RERUN)
    rerun_request = Store(layout, RERUN).request() or Request()
    if rerun and rerun.state == SUCCEEDED and not rerun_request.part:
        return rerun
    if rerun_request.earlier.follows_rerun:
        hint = "`bootstrap-agent run --again` applies the whole config"
        raise AgentError("not_applied", "a partial or unsuccessful re-run has followed the last whole one", hint)

    launch = records.get(LAUNCH)
    if not launch:
        # This raises if the record is damaged, which is not the same as never having run.
        Store(layout, LAUNCH).load()
        raise AgentError("never_ran", "nothing has run on this instance", "see bootstrap-agent status")
    if launch.state != SUCCEEDED:
        state = "is still running" if launch.state == RUNNING else "failed"
        raise AgentError("not_applied", f"the launch {state}, so no config is applied", "see bootstrap-agent status")
    return launch


def _values_of_later_phases(layout: Layout, records: dict[str, Record]) -> list[dict[str, Any]]:
    """Return the values that were stored by the phases that succeeded after the launch, oldest first."""
    phases = [phase for phase in (ON_BOOT, ON_SERVICE) if phase in records]
    phases.sort(key=lambda phase: records[phase].number)

    stored = []
    for phase in phases:
        values = Store(layout, phase).private("values")
        if values and records[phase].state == SUCCEEDED:
            stored.append(values)
    return stored
