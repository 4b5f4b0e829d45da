"""What `install` can ask of every instance of an image, whatever its userdata. The builder itself is exempt."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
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

REQUIRE_RUN, AFTER_CLOUD_INIT = "require-run.json", "after-cloud-init.json"


def set_up_image(machine: Machine, wanted: Mapping[str, dict[str, Any]]) -> None:
    """Turn these on; and for all that are on, note that this machine builds the image."""
    layout = machine.layout
    settings = {name: saved for name in (REQUIRE_RUN, AFTER_CLOUD_INIT) if (saved := _saved(layout, name))}
    if settings := {**settings, **wanted}:
        builder = machine.firmware_id
        if not builder:
            with contextlib.suppress(AgentError):  # a builder that is not on EC2 has no IMDS after a reboot either
                builder = ask_instance_id(machine, 3)
        for name, values in settings.items():
            write_file(layout.settings / name, json.dumps({**values, "builder": builder}).encode() + b"\n")
        # For the rest of this boot, even where the builder has no id.
        write_file(layout.runtime / "builder", b"", sync=False)


def should_await_cloud_init(machine: Machine) -> bool:
    """Raises AgentError if there is no telling which machine this is."""
    saved = _for_instances(machine, AFTER_CLOUD_INIT)
    return bool(saved) and (machine.firmware_id or ask_instance_id(machine)) not in ("", saved["builder"])


def fail_if_never_run(parts: Parts, not_a_launch: str) -> None:
    """Wait for the userdata. If it does not come, queue a run that can only fail."""
    machine, store = parts.machine, parts.store(LAUNCH)
    if not (saved := _for_instances(machine, REQUIRE_RUN)):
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


def _for_instances(machine: Machine, name: str) -> dict[str, Any]:
    """Empty if it is off, or this is plainly the builder."""
    saved = _saved(machine.layout, name)
    if not saved or (machine.layout.runtime / "builder").exists() or saved["builder"] == machine.firmware_id != "":
        return {}
    return saved


def _saved(layout: Layout, name: str) -> dict[str, Any]:
    try:
        saved = json.loads((layout.settings / name).read_bytes())
        seconds = {"seconds": float(saved["seconds"])} if name == REQUIRE_RUN else {}
        return {**seconds, "builder": str(saved["builder"])}
    except (OSError, ValueError, LookupError, TypeError):
        return {}
