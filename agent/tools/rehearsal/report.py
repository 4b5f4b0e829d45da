"""The report that ends a rehearsal, as text or as JSON."""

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
    runs = runs_of(status_view(MovedMachine(layout)))
    lines = ["", "What each listener heard:"]
    for listener, heard in _heard(world, layout).items():
        text = ", ".join(heard) or _why_nothing(listener, runs)
        lines.append(f"  {listener:16}{printable(text)}")
    lines.append(f"The instance is {world.group.state}.")
    lines += _flags_to_supply(not_supplied)

    lines.append("")
    summary = Summary(layout, colour=colour)
    for phase, run in runs.items():
        lines += _outcome(phase, run, summary)

    listening = world.listening()
    if listening.report_only:
        lines.append(
            "This was only a report. The group was given no launch hook, as --report-only would leave one waiting."
        )
    elif listening.codedeploy and not listening.on_failure:
        lines.append(
            "This group has no hook of CodeDeploy's, so a failed launch is removed. on_failure: keep would keep it."
        )
    if launch.not_played:
        lines += ["", "Nothing was run, so this does not show that the host would work. Not played:"]
        lines += [f"  {printable(what)}" for what in launch.not_played]
    elif not Rehearsal.of(layout).executes:
        lines.append("No step was run, so this does not show that they work. --execute runs them on this machine.")
    return "\n".join(lines)


def _flags_to_supply(not_supplied: Mapping[str, bool]) -> list[str]:
    """`not_supplied` has each flag, with whether the run went on without it."""
    forgiven = [f"  {printable(flag)}" for flag, went_on in not_supplied.items() if went_on]
    missing = [f"  {printable(flag)}" for flag, went_on in not_supplied.items() if not went_on]

    lines = []
    if forgiven:
        heading = "Not supplied, so not checked (values became STAND-IN text; objects were not read). To supply them:"
        lines += ["", heading, *forgiven]
    if missing:
        lines += ["", "Missing. To supply them:", *missing]
    return lines


def _outcome(phase: str, run: View, summary: Summary) -> list[str]:
    lines = [f"{phase} {run['state']}"]
    if run["reason"]:
        lines.append(summary.error(run["reason"]))
    for warning in run.get("warnings", []):
        lines.append(f"warning: {printable(warning)}")
    for signal in run["signals"]:
        if signal["state"] not in (DELIVERED, NOT_NEEDED):
            lines.append(printable(f"warning: {signal['target']} has not been told: {signal['detail']}"))
    return lines


def report_as_json(world: World, layout: Layout, launch: Launch, not_supplied: Mapping[str, bool], code: int) -> str:
    document = {
        "exit_code": code,
        "heard": _heard(world, layout),
        "instance_state": world.group.state,
        "not_played": list(launch.not_played),
        "not_supplied": list(not_supplied),
        "status": status_view(MovedMachine(layout)),
    }
    return json.dumps(document, indent=2)


def _heard(world: World, layout: Layout) -> dict[str, list[str]]:
    """Return what each listener heard, taken from its own side and not from what the agent believes."""
    heard: dict[str, list[str]] = {"codedeploy": []}
    if layout.exit_code.exists():
        heard["codedeploy"].append(f"marker {layout.exit_code.read_text().strip()}")
    heard["cloudformation"] = world.stack.signals
    if world.listening().wait_handle:
        heard["wait_handle"] = [f"{signal['Status']} ({signal['Reason']})" for signal in world.aws.wait_handle_signals]
    heard["lifecycle"] = [f"{result} ({hook})" for hook, result in world.group.results]
    heard["health"] = world.group.health
    return heard


def _why_nothing(listener: str, runs: Mapping[str, View]) -> str:
    last_detail = ""
    for run in runs.values():
        for signal in run["signals"]:
            if signal["target"] == listener:
                last_detail = signal["detail"]
    return f"nothing: {last_detail}" if last_detail else "nothing"
