"""What `install` can ask of every instance of an image, whatever its userdata. The builder itself is exempt."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agent.durations import show_duration
from agent.errors import AgentError
from agent.host import systemd
from agent.host.durable import write_file
from agent.host.layout import Layout
from agent.host.machine import Machine
from agent.promise.phases import CFN_INIT, LAUNCH
from agent.promise.standing import Role, Standing
from agent.run.entry import NewRun, enter
from agent.run.ownership import ask_instance_id
from agent.run.parts import Parts
from agent.state.formats import encoded
from agent.state.reasons import reason_of
from agent.state.request import Request
from agent.state.standing import read_standing

# Each option is a file among the image's settings.
REQUIRE_RUN = "require-run.json"
AFTER_CLOUD_INIT = "after-cloud-init.json"

_BUILDER_IMDS_SECONDS = 3


def set_up_image(machine: Machine, wanted: Mapping[str, dict[str, Any]]) -> None:
    """Turn these options on; and in every option that is on, note that this machine builds the image."""
    layout = machine.layout
    options = {}
    for name in (REQUIRE_RUN, AFTER_CLOUD_INIT):
        saved = _read_option(layout, name)
        if saved:
            options[name] = saved
    options.update(wanted)
    if not options:
        return

    builder = _builder_id(machine)
    for name, values in options.items():
        write_file(layout.settings / name, encoded({**values, "builder": builder}))

    # This exempts the builder for the rest of this boot, even if it has no id.
    write_file(_builder_marker(layout), b"", sync=False)


def should_await_cloud_init(machine: Machine) -> bool:
    """This raises AgentError if there is no telling which machine this is."""
    option = _option_for_instance(machine, AFTER_CLOUD_INIT)
    if not option:
        return False

    instance_id = machine.firmware_id or ask_instance_id(machine)
    return not _is_exempt(instance_id, option)


def fail_if_never_run(parts: Parts, not_a_launch: str) -> None:
    """Wait for the userdata to start a run. If it does not, queue a run that can only fail."""
    machine = parts.machine
    option = _option_for_instance(machine, REQUIRE_RUN)
    if not option:
        return

    systemd.show_status("waiting for the userdata to start a run")
    started_at = machine.wall_time()
    has_begun = machine.clock.wait(lambda: _has_run_begun(parts), option["seconds"])
    if has_begun:
        return

    with contextlib.suppress(AgentError):
        instance_id = ask_instance_id(machine)
        # IMDS may have been slow, and the userdata may have come meanwhile.
        if _is_exempt(instance_id, option) or _has_run_begun(parts):
            return
        _queue_failure(parts, option["seconds"], started_at, not_a_launch)


def _has_run_begun(parts: Parts) -> bool:
    # A call of cfn-init counts too, as such userdata signals for itself.
    for phase in (LAUNCH, CFN_INIT[0]):
        standing = read_standing(parts.machine, parts.store(phase)).standing
        if standing not in (Standing.ABSENT, Standing.FOREIGN):
            return True
    return False


def _queue_failure(parts: Parts, seconds_waited: float, started_at: float, not_a_launch: str) -> None:
    error = AgentError(
        "never_started",
        f"nothing started bootstrap-agent within {show_duration(seconds_waited)} of the boot",
        "check that the userdata calls `bootstrap-agent run`, and /var/log/cloud-init-output.log",
    )
    entry = enter(
        parts,
        parts.store(LAUNCH),
        Role.USERDATA,
        Request(refusal=reason_of(error)),
        new_run=NewRun(started_at=started_at, not_a_launch=not_a_launch, queued=True),
    )
    if entry.run:
        entry.run.lock.release()


def _builder_id(machine: Machine) -> str:
    if machine.firmware_id:
        return machine.firmware_id
    try:
        return ask_instance_id(machine, _BUILDER_IMDS_SECONDS)
    except AgentError:
        # A builder that is not on EC2 has no IMDS after a reboot either, so it stays exempt.
        return ""


def _builder_marker(layout: Layout) -> Path:
    return layout.runtime / "builder"


def _is_exempt(instance_id: str, option: dict[str, Any]) -> bool:
    """The builder is exempt, and so is a machine that is not on EC2."""
    return instance_id in ("", option["builder"])


def _option_for_instance(machine: Machine, name: str) -> dict[str, Any]:
    """Return an empty dict if the option is off, or if this machine is plainly the builder."""
    option = _read_option(machine.layout, name)
    if not option or _builder_marker(machine.layout).exists():
        return {}
    if machine.firmware_id and machine.firmware_id == option["builder"]:
        return {}
    return option


def _read_option(layout: Layout, name: str) -> dict[str, Any]:
    option: dict[str, Any] = {}
    try:
        saved = json.loads((layout.settings / name).read_bytes())
        if name == REQUIRE_RUN:
            option["seconds"] = float(saved["seconds"])
        option["builder"] = str(saved["builder"])
    except (OSError, ValueError, LookupError, TypeError):
        return {}
    return option
