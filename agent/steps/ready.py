"""The built-in step for `--ready`, which waits for a unit, a URL or a path."""

from __future__ import annotations

from dataclasses import dataclass

from agent.errors import AgentError, Transient
from agent.host.units_state import UnitState, unit_states
from agent.provision import jobs
from agent.steps.action import Action, Context, failure
from agent.steps.options import option
from agent.steps.probe import READY_TARGET
from agent.steps.units import CODE, PAUSE_SECONDS, show_journal
from agent.steps.wait import Wait
from agent.userdata.units import STEADY_SECONDS, is_newly_up


@dataclass(frozen=True)
class Ready(Action):
    """No config names this kind. It is `--ready`: the launch waits for this, for as long as its deadline allows."""

    ready: str = option(READY_TARGET, "A unit, or what `wait` takes.")

    @property
    def is_unit(self) -> bool:
        """Otherwise it is a URL or a path."""
        return "/" not in self.ready

    def apply(self, context: Context) -> bool:
        if not self.is_unit:
            return Wait(self.ready).apply(context)
        assert context.launch
        if not context.launch.machine.has_units():
            raise failure(f"{self.ready} is a unit, and systemd is not running", "give --ready a URL or a path")
        self._refuse_deadlock(context)
        try:
            self._await_unit(context)
        except AgentError:
            show_journal(self.ready, context)
            raise
        return False

    def _refuse_deadlock(self, context: Context) -> None:
        chain = jobs.deadlock(context.tools, self.ready)
        if chain:
            message = f"{' is ordered after '.join(chain)}, which is waiting for this run, so it would never start"
            raise failure(message, "add --detach or --after-cloud-init")

    def _await_unit(self, context: Context) -> None:
        """A unit that has failed is given a little time, as something else may be about to start it again."""
        grace = None
        while True:
            unit = self._read_state(context)
            if unit and _is_ready(unit):
                return
            if unit and unit.has_failed:
                grace = grace or context.deadline.at_most(STEADY_SECONDS)
                if grace.stopped():
                    raise AgentError(CODE, f"{unit.Id} has failed: {unit.how_it_ended}")
            elif unit:
                grace = None
            context.deadline.sleep(PAUSE_SECONDS)
            if context.deadline.stopped():
                raise Transient("timeout", context.progress, "find out why it is not up")

    def _read_state(self, context: Context) -> UnitState | None:
        try:
            [unit] = unit_states([self.ready], context.deadline)
        except Transient as error:
            context.progress = context.progress or error.message
            return None
        state = "does not exist" if unit.LoadState == "not-found" else f"is {unit.ActiveState} ({unit.SubState})"
        context.progress = f"{unit.Id} {state}"
        return unit


def _is_ready(unit: UnitState) -> bool:
    if unit.has_done_its_work:
        return True
    return unit.is_up and not is_newly_up(unit)
