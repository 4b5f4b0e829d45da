"""The `service` step, which starts, restarts or stops a systemd unit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from agent.promise.phases import LAUNCH, ON_BOOT, ON_SERVICE, ON_TERMINATE, RERUN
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
        units.reload_systemd(context.tools)
        if self.state == "stopped":
            return self._stop(context)
        return self._start(context)

    def rehearse(self, context: Context) -> None:
        if self.state == "started" and self.restart_on is None:
            context.output(b"it has no restart_on: before service, it is restarted if its own settings have changed\n")

    def _stop(self, context: Context) -> bool:
        unit = units.read_unit(context.tools, self.service)
        is_absent = not unit.exists and not unit.is_up
        if is_absent and not self.enabled:
            raise Skip(f"there is no unit {unit.Id}")

        has_enablement_changed = False
        if self.enabled is not None:
            has_enablement_changed = units.set_enabled(context.tools, self.service, self.enabled)
        was_stopped = units.stop(context.tools, self.service, block=self.block)
        return was_stopped or has_enablement_changed

    def _start(self, context: Context) -> bool:
        enabled = True if self.enabled is None else self.enabled
        has_enablement_changed = units.set_enabled(context.tools, self.service, enabled)
        if enabled:
            self._warn_if_lost_at_reboot(context)

        was_restarted = False
        if self.restart_on is None:
            was_restarted = self._restart_if_stale(context)
        elif any(context.has_changed(step) for step in self.restart_on):
            units.restart(context.tools, self.service, block=self.block)
            return True
        if was_restarted and not self.block:
            return True

        was_started = units.start(context.tools, self.service, block=self.block)
        return was_started or was_restarted or has_enablement_changed

    def _warn_if_lost_at_reboot(self, context: Context) -> None:
        assert context.launch
        # `on_boot` starts the unit at each boot itself, and no boot follows a drain.
        if context.launch.record.phase in (ON_BOOT, ON_TERMINATE):
            return
        if units.is_lost_at_reboot(context.tools, self.service):
            context.warn(
                f"{self.service} has no [Install] section, so it will be down after a reboot. "
                "Give it one with WantedBy=multi-user.target, or say enabled: false"
            )

    def _restart_if_stale(self, context: Context) -> bool:
        """A package starts its daemon as it is installed, before a later step has written the settings."""
        assert context.launch
        record = context.launch.record
        records = all_records(context.layout)
        may_restart = is_before_service(record, records)
        since = record.started_at
        if may_restart and LAUNCH in records:
            since = records[LAUNCH].started_at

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
    """Tell whether this run comes before the instance has taken any traffic, so that a restart disturbs no one."""
    if record.phase == RERUN:
        return LAUNCH in records and records[LAUNCH].state == FAILED
    return record.phase in (LAUNCH, ON_SERVICE)
