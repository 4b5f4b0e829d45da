from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from agent.provision import units
from agent.steps.action import Action, Context, Skip
from agent.steps.options import BOOLEAN, LINE, list_of, matching, one_of, option

UNIT = matching("unit", r"[A-Za-z0-9_][A-Za-z0-9_.:@\\-]{0,254}", "one unit's name, such as nginx or prune.timer")


@dataclass(frozen=True)
class Service(Action):
    """Enables and starts a systemd unit, or stops it. It fails, with the journal's tail, if the unit dies at once."""

    service: str = option(UNIT, "The unit. A name with no suffix is a `.service`.")
    restart_on: tuple[str, ...] = option(
        list_of(LINE), "Names of steps. If any of them changed something, restart it, once.", (), names_steps=True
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
        if any(map(context.has_changed, self.restart_on)):
            units.restart(tools, name, block=self.block)
            return True
        return units.start(tools, name, block=self.block) or switched
