"""A run's first record, and taking over one that is stored. The caller holds the run's lock."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from typing import Any

from agent.errors import AgentError
from agent.host import facts
from agent.host.identity import ProcessId, boot_id, firmware_id
from agent.host.layout import Layout
from agent.state.ledger import Ledger, stored_request
from agent.state.record import FAILED, Reason, Record
from agent.state.request import Request
from agent.state.store import Store, all_records

# How long a queued run may go without a runner before its guard fails it.
QUEUE_SECONDS = 60


def prepare_runtime(layout: Layout) -> None:
    layout.runtime.mkdir(parents=True, exist_ok=True)
    if layout.moved and not (layout.runtime / "boot").exists():
        token = layout.runtime / f"boot-{os.getpid()}"
        token.write_text(os.urandom(8).hex())
        with contextlib.suppress(FileExistsError):  # linked, so that it is never seen half-written
            os.link(token, layout.runtime / "boot")
        token.unlink()


def begin(store: Store, request: Request, **fields: Any) -> Ledger:
    """Store a new run in place of that phase's last one."""
    layout, now = store.layout, time.monotonic()
    number = 1 + max((record.number for record in all_records(layout).values()), default=0)
    erase(store)
    record = Record(
        phase=store.phase,
        number=number,
        boot=boot_id(layout),
        owner=ProcessId.of(os.getpid()),
        started_at=time.time(),
        uptime=facts.uptime(),
        origin=now,
        kill_at=now + QUEUE_SECONDS,
        not_a_launch="",
        firmware_id=firmware_id(layout),
    )
    ledger = Ledger(store, record._replace(**fields), request)
    ledger.begin()
    return ledger


def erase(store: Store) -> None:
    with contextlib.suppress(OSError):  # a journal with no record reads as damage, so it goes first
        store.journal_path.unlink()
    for folder in (store.directory, store.runtime, store.layout.step_logs(store.phase)):
        shutil.rmtree(folder, ignore_errors=True)


def begin_after_damage(store: Store, damage: AgentError, fallback: Request, not_a_launch: str) -> Ledger:
    """Set the state aside and start a record that can only fail: the steps may have run."""
    succeeded_on, request = store.succeeded_on(), stored_request(store) or fallback
    with contextlib.suppress(OSError):
        store.directory.rename(store.directory.with_name(f"{store.phase}.damaged-{time.time_ns()}"))
    reason = Reason.of(damage)
    ledger = begin(store, request._replace(refusal=reason), not_a_launch=not_a_launch)
    if succeeded_on is not None:  # AWS has heard SUCCESS, and must not hear the opposite
        ledger.decide(reason, {FAILED: ("codedeploy",)})
    return ledger


def take_over(store: Store, record: Record) -> Ledger:
    request = stored_request(store)
    lost = Reason.of(AgentError("state_unreadable", f"the saved request in {store.directory} is damaged"))
    return Ledger(store, record, request or Request(refusal=lost))
