"""`install --require-run`: an instance whose userdata never starts the agent has failed."""

from __future__ import annotations

import contextlib
import json
import time
from typing import Any

from agent.deadline import Deadline
from agent.durations import show_duration
from agent.errors import AgentError
from agent.host import systemd
from agent.host.durable import write_file
from agent.host.identity import firmware_id
from agent.host.layout import Layout
from agent.host.locks import Lock
from agent.run.beginning import begin
from agent.run.ownership import ask_instance_id
from agent.state.record import CFN_INIT, LAUNCH, Reason
from agent.state.request import Request
from agent.state.store import Store, is_foreign

_NAME = "require-run.json"


def require_run(layout: Layout, seconds: float | None = None) -> None:
    """Turn it on; or, with no time, only note that this machine builds an image, if it is on."""
    saved = _saved(layout)
    if seconds or saved:
        builder = firmware_id(layout)
        if not builder:
            with contextlib.suppress(AgentError):  # a builder that is not on EC2 has no IMDS after a reboot either
                builder = ask_instance_id(layout, 3)
        settings = {"seconds": seconds or saved["seconds"], "builder": builder}
        write_file(layout.settings / _NAME, json.dumps(settings).encode() + b"\n")
        # For the rest of this boot, even where the builder has no id.
        write_file(layout.runtime / "builder", b"", sync=False)


def fail_if_never_run(layout: Layout, not_a_launch: str) -> None:
    """Wait for the userdata. If it does not come, queue a run that can only fail."""
    saved, store = _saved(layout), Store(layout, LAUNCH)
    if not saved or (layout.runtime / "builder").exists() or saved["builder"] == firmware_id(layout) != "":
        return
    systemd.show_status("waiting for the userdata to start a run")
    patience, lock = Deadline(saved["seconds"]), Lock(store.lock_path)
    began = {"started_at": time.time(), "not_a_launch": not_a_launch}
    while not (store.has_begun() or _called_cfn_init(layout) or patience.stopped()):
        time.sleep(min(1, patience.remaining()))
    if _called_cfn_init(layout):  # such userdata signals for itself
        return
    with contextlib.suppress(AgentError):
        if store.has_begun() or ask_instance_id(layout) in ("", saved["builder"]) or not lock.acquire():
            return
        if not store.has_begun():
            problem = AgentError(
                "never_started",
                f"nothing started bootstrap-agent within {show_duration(saved['seconds'])} of the boot",
                "check that the userdata calls `bootstrap-agent run`, and /var/log/cloud-init-output.log",
            )
            begin(store, Request(refusal=Reason.of(problem)), handed_over=True, **began)
        lock.release()


def _called_cfn_init(layout: Layout) -> bool:
    record = Store(layout, CFN_INIT[0]).peek()
    return record is not None and not is_foreign(record, layout)


def _saved(layout: Layout) -> dict[str, Any]:
    try:
        saved = json.loads((layout.settings / _NAME).read_bytes())
        return {"seconds": float(saved["seconds"]), "builder": str(saved["builder"])}
    except (OSError, ValueError, LookupError, TypeError):
        return {}
