"""The closing words of a rehearsal."""

from __future__ import annotations

import json
from collections.abc import Mapping

from agent.host.layout import Layout
from agent.host.machine import MovedMachine
from agent.promise.record import DELIVERED, NOT_NEEDED
from agent.state.summary import Summary, runs_of
from agent.state.view import View, status_view
from agent.terminal import printable
from agent.tools.rehearsal.launch import Launch
from agent.tools.rehearsal.settings import Rehearsal
from agent.tools.rehearsal.world import World


def report(world: World, layout: Layout, launch: Launch, not_supplied: Mapping[str, bool], *, colour: bool) -> str:
    runs, summary = runs_of(status_view(MovedMachine(layout))), Summary(layout, colour=colour)
    lines = ["", "What each listener heard:"]
    for listener, heard in _heard(world, layout).items():
        lines.append(f"  {listener:16}{printable(', '.join(heard) or _why_nothing(listener, runs))}")
    lines.append(f"The instance is {world.group.state}.")
    for stood_in, heading in (
        (True, "Not supplied, so not checked (values became STAND-IN text; objects were not read). To supply them:"),
        (False, "Missing. To supply them:"),
    ):
        flags = [f"  {printable(flag)}" for flag in not_supplied if not_supplied[flag] == stood_in]
        lines += ["", heading, *flags] if flags else []
    lines.append("")
    for phase, view in runs.items():
        lines.append(f"{phase} {view['state']}")
        lines += [summary.error(view["reason"])] if view["reason"] else []
        lines += [f"warning: {printable(warning)}" for warning in view.get("warnings", [])]
        lines += [
            printable(f"warning: {signal['target']} has not been told: {signal['detail']}")
            for signal in view["signals"]
            if signal["state"] not in (DELIVERED, NOT_NEEDED)
        ]
    listening = world.listening()
    if listening.codedeploy and not listening.on_failure:
        lines.append(
            "This group has no hook of CodeDeploy's, so a failed launch is removed. on_failure: keep would keep it."
        )
    if launch.not_played:
        lines += ["", "Nothing was run, so this does not show that the host would work. Not played:"]
        lines += [f"  {printable(what)}" for what in launch.not_played]
    elif not Rehearsal.of(layout).executes:
        lines.append("No step was run, so this does not show that they work. --execute runs them on this machine.")
    return "\n".join(lines)


def report_as_json(world: World, layout: Layout, launch: Launch, not_supplied: Mapping[str, bool], code: int) -> str:
    found = {
        "exit_code": code,
        "heard": _heard(world, layout),
        "instance_state": world.group.state,
        "not_played": list(launch.not_played),
        "not_supplied": list(not_supplied),
        "status": status_view(MovedMachine(layout)),
    }
    return json.dumps(found, indent=2)


def _heard(world: World, layout: Layout) -> dict[str, list[str]]:
    """From the listeners' own side, not from what the agent believes."""
    handle = [f"{signal['Status']} ({signal['Reason']})" for signal in world.aws.wait_handle_signals]
    return {
        "codedeploy": [f"marker {layout.exit_code.read_text().strip()}"] if layout.exit_code.exists() else [],
        "cloudformation": world.stack.signals,
        **({"wait_handle": handle} if world.listening().wait_handle else {}),
        "lifecycle": [f"{result} ({hook})" for hook, result in world.group.results],
        "health": world.group.health,
    }


def _why_nothing(listener: str, runs: Mapping[str, View]) -> str:
    details = [signal["detail"] for view in runs.values() for signal in view["signals"] if signal["target"] == listener]
    return f"nothing: {details[-1]}" if details and details[-1] else "nothing"
