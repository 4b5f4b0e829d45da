"""State belongs to one instance. This tells whose it is, and removes it."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path

from agent.deadline import Deadline
from agent.errors import AgentError
from agent.host import files
from agent.host.identity import boot_id, firmware_id
from agent.host.layout import Layout
from agent.host.locks import Lock
from agent.run.background import stop_all
from agent.state.ledger import stored_request
from agent.state.record import CFN_INIT, LAUNCH, PHASES
from agent.state.store import Store, all_records, is_foreign

IMDS_SECONDS = 120


def ask_instance_id(layout: Layout, seconds: float = IMDS_SECONDS) -> str:
    """Empty where IMDS is turned off."""
    from agent.aws import imds
    from agent.aws.instance import Instance

    if imds.is_disabled():
        return ""
    return Instance(imds.Imds(), layout.runtime).identity(Deadline(seconds), fresh=True).id


def drop_foreign_state(layout: Layout) -> None:
    """Remove what was baked into the image. Raises if there is state and no way to tell whose it is."""
    if not (layout.state / "runs").exists() and not layout.exit_code.exists():
        return
    lock = Lock(layout.runtime / "ownership.lock")
    with contextlib.suppress(OSError):
        lock.acquire(2 * IMDS_SECONDS)
    try:
        if _state_is_foreign(layout):
            remove_state(layout)
    finally:
        lock.release()


def _state_is_foreign(layout: Layout) -> bool:
    # cfn-init works without IMDS, so its records do not say whose they are.
    launch, records = Store(layout, LAUNCH), [r for r in all_records(layout).values() if r.phase not in CFN_INIT]
    if not records:
        if not launch.directory.exists():
            return layout.exit_code.exists()  # a marker with no run behind it
        witness = launch.succeeded_on()  # the record is damaged
        return witness is not None and witness != ask_instance_id(layout)
    record = records[0]
    if firmware_id(layout) and not layout.moved:
        return is_foreign(record, layout)
    if is_foreign(record, layout):
        return True
    # This boot cannot have been baked in. A moved root is often shared by several simulated instances.
    this_boot = record.boot == boot_id(layout)
    if this_boot and not layout.moved:
        return False
    try:
        return is_foreign(record, layout, ask_instance_id(layout, 10 if this_boot else IMDS_SECONDS))
    except AgentError as error:
        if this_boot:
            return False
        error.message = f"cannot tell whether the stored run is this instance's: {error.message}"
        raise


def remove_state(layout: Layout) -> None:
    stop_all(layout)
    request = stored_request(Store(layout, LAUNCH))
    # The markers go first: they are what a deployment would believe.
    if request and request.listening.marker:
        files.remove(Path(request.listening.marker))
    files.remove(layout.exit_code)
    files.remove(layout.status)
    files.remove(layout.instance_store)
    folders = [layout.state / "runs", layout.state / "staging", layout.state / "formatting", layout.logs / "steps"]
    for folder in (*folders, *(Store(layout, phase).runtime for phase in PHASES)):
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)
    for log in layout.logs.glob(f"{layout.agent_log.name}*"):
        log.unlink()
