"""`install --require-run`: an instance whose userdata never starts the agent has failed."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from agent.durations import show_duration
from agent.errors import AgentError
from agent.host import systemd
from agent.host.durable import write_file
from agent.host.layout import Layout
from agent.host.machine import Machine
from agent.promise.phases import CFN_INIT, LAUNCH
from agent.promise.standing import Role, Standing
from agent.run.entry import enter
from agent.run.ownership import ask_instance_id
from agent.run.parts import Parts
from agent.state.look import look
from agent.state.reasons import reason_of
from agent.state.request import Request

_NAME = "require-run.json"


def require_run(machine: Machine, seconds: float | None = None) -> None:
    """Turn it on; or, with no time, only note that this machine builds an image, if it is on."""
    layout = machine.layout
    saved = _saved(layout)
    if seconds or saved:
        builder = machine.firmware_id
        if not builder:
            with contextlib.suppress(AgentError):  # a builder that is not on EC2 has no IMDS after a reboot either
                builder = ask_instance_id(machine, 3)
        settings = {"seconds": seconds or saved["seconds"], "builder": builder}
        write_file(layout.settings / _NAME, json.dumps(settings).encode() + b"\n")
        # For the rest of this boot, even where the builder has no id.
        write_file(layout.runtime / "builder", b"", sync=False)


def fail_if_never_run(parts: Parts, not_a_launch: str) -> None:
    """Wait for the userdata. If it does not come, queue a run that can only fail."""
    machine, store = parts.machine, parts.store(LAUNCH)
    saved = _saved(machine.layout)
    if not saved or (machine.layout.runtime / "builder").exists() or saved["builder"] == machine.firmware_id != "":
        return

    def has_begun() -> bool:  # userdata that calls cfn-init signals for itself
        stores = (store, parts.store(CFN_INIT[0]))
        return any(look(machine, one)[0] not in (Standing.ABSENT, Standing.FOREIGN) for one in stores)

    systemd.show_status("waiting for the userdata to start a run")
    known: dict[str, Any] = {
        "started_at": machine.wall_time(),
        "not_a_launch": not_a_launch,
        "queued": True,
        "handed_over": True,
    }
    if machine.clock.wait(has_begun, saved["seconds"]):
        return
    with contextlib.suppress(AgentError):
        if ask_instance_id(machine) in ("", saved["builder"]) or has_begun():
            return
        problem = AgentError(
            "never_started",
            f"nothing started bootstrap-agent within {show_duration(saved['seconds'])} of the boot",
            "check that the userdata calls `bootstrap-agent run`, and /var/log/cloud-init-output.log",
        )
        if run := enter(parts, store, Role.USERDATA, Request(refusal=reason_of(problem)), **known).run:
            run.lock.release()


def _saved(layout: Layout) -> dict[str, Any]:
    try:
        saved = json.loads((layout.settings / _NAME).read_bytes())
        return {"seconds": float(saved["seconds"]), "builder": str(saved["builder"])}
    except (OSError, ValueError, LookupError, TypeError):
        return {}
