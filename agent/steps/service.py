from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from agent.promise.phases import LAUNCH, ON_SERVICE, RERUN
from agent.promise.record import FAILED, Record
from agent.provision import unit_settings, units
from agent.state.store import all_records
from agent.steps.action import Action, Context, Skip
from agent.steps.options import BOOLEAN, LINE, list_of, matching, one_of, option

UNIT = matching("unit", r"[A-Za-z0-9_][A-Za-z0-9_.:@\\-]{0,254}", "one unit's name, such as nginx or prune.timer")


@dataclass(frozen=True)
class Service(Action):
    """Enables and starts a systemd unit, or stops it. It fails, with the journal's tail, if the unit dies at once."""

    service: str = option(UNIT, "The unit. A name with no suffix is a `.service`.")
    restart_on: tuple[str, ...] | None = option(
        list_of(LINE),
        "Names of steps. If any of them changed something, restart it, once. By default, before the instance is in "
        "service, it is restarted if its own settings have changed since it started. `[]` never restarts it.",
        None,
        names_steps=True,
    )
    state: str = option(one_of("started", "stopped"), "Whether it is to run now.", "started")
    enabled: bool | None = option(
        BOOLEAN, "Whether it starts at boot. By default a started unit is enabled, and a stopped one left alone.", None
    )
    block: bool = option(BOOLEAN, "Wait until it has started or stopped. With `false` the job is only queued.", True)

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        if given.get("state") == "stopped" and given.get("restart_on"):
            yield "restart_on", "does not go with state: stopped"

    def apply(self, context: Context) -> bool:
        tools, name = context.tools, self.service
        units.reload_systemd(tools)
        if self.state == "stopped":
            unit = units.look(tools, name)
            if not (unit.exists or unit.is_up or self.enabled):
                raise Skip(f"there is no unit {unit.Id}")
            switched = self.enabled is not None and units.set_enabled(tools, name, self.enabled)
            return units.stop(tools, name, block=self.block) or switched
        switched = units.set_enabled(tools, name, self.enabled is not False)
        if any(map(context.has_changed, self.restart_on or ())):
            units.restart(tools, name, block=self.block)
            return True
        restarted = self.restart_on is None and self._restart_if_stale(context)
        if restarted and not self.block:
            return True
        return units.start(tools, name, block=self.block) or restarted or switched

    def rehearse(self, context: Context) -> None:
        if self.state == "started" and self.restart_on is None:
            context.output(b"it has no restart_on: before service, it is restarted if its own settings have changed\n")

    def _restart_if_stale(self, context: Context) -> bool:
        """A package starts its daemon as it is installed, before a later step has written the settings."""
        assert context.launch
        record = context.launch.record
        records = all_records(context.layout)
        may_restart = is_before_service(record, records)
        since = records.get(LAUNCH, record).started_at if may_restart else record.started_at
        restarted = False
        for unit, path in unit_settings.stale_units(context.tools, self.service, since):
            if may_restart and unit.is_restartable:
                context.output(f"restarting {unit.Id}, as {path} changed after it started\n".encode(errors="replace"))
                units.restart(context.tools, unit.Id, block=self.block)
                restarted = True
            else:
                context.warn(
                    f"{unit.Id} was not restarted, though {path} changed after it started. "
                    "Name the step that changes it in restart_on, or say restart_on: []"
                )
        return restarted


def is_before_service(record: Record, records: Mapping[str, Record]) -> bool:
    """Whether this run comes before the instance has taken any traffic, so that a restart disturbs no one."""
    if record.phase == RERUN:
        return LAUNCH in records and records[LAUNCH].state == FAILED
    return record.phase in (LAUNCH, ON_SERVICE)
