"""What this instance has applied, from its stored runs."""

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
from agent.promise.record import RUNNING, SUCCEEDED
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
    """The launch; or `run --again`, where that has succeeded since."""
    records = {
        phase: record for phase, record in all_records(layout).items() if not is_foreign(record, firmware_id(layout))
    }
    launch = Store(layout, LAUNCH)
    rerun = Store(layout, RERUN).request() or Request()
    has_rerun = not rerun.part and RERUN in records and records[RERUN].state == SUCCEEDED
    if rerun.earlier.follows_rerun and not has_rerun:
        hint = "`bootstrap-agent run --again` applies the whole config"
        raise AgentError("not_applied", "a partial or unsuccessful re-run has followed the last whole one", hint)
    record = records.get(RERUN if has_rerun else LAUNCH)
    if not record:
        launch.load()  # damage is not the same as never
        raise AgentError("never_ran", "nothing has run on this instance", "see bootstrap-agent status")
    if record.state != SUCCEEDED:
        state = "is still running" if record.state == RUNNING else "failed"
        raise AgentError("not_applied", f"the launch {state}, so no config is applied", "see bootstrap-agent status")
    store = Store(layout, record.phase)
    request, saved = store.request(), store.private("inputs")
    if request and request.init:
        raise AgentError("not_applied", "this instance ran a stack's metadata, not a config", "cfn-hup follows that")
    if request and request.after_cloud_init and not (saved or record.config):
        raise AgentError("not_applied", "this instance ran only its userdata, and no config")
    if not (request and saved):
        hint = "if the run has just ended, try again; `bootstrap-agent run --again` applies the config anew"
        raise AgentError("not_applied", "the run kept no record of its inputs", hint)
    try:
        snapshot, own = Snapshot(**saved), store.private("values") or {"inputs": {}, "captures": {}}
        documents = store.private("config") or launch.private("config")
        captures = dict(own["captures"])
        # What the run only looked at, a later phase may since have read for real.
        for phase in sorted({ON_BOOT, ON_SERVICE} & set(records), key=lambda phase: records[phase].number):
            later = Store(layout, phase).private("values")
            if later and record.phase == LAUNCH and records[phase].state == SUCCEEDED:
                snapshot.versions.update({k: v for k, v in later["inputs"].items() if k not in own["inputs"]})
                captures = {**later["captures"], **captures}
        return Applied(request, {key: Document(*fields) for key, fields in documents.items()}, captures, snapshot)
    except DAMAGE as error:
        raise Unreadable(store.directory / "inputs.json") from error
