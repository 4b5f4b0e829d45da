"""The built-in step that checks the units which the userdata starts or configures."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from agent.deadline import Deadline
from agent.errors import AgentError
from agent.host import shutdown
from agent.host.cloud_init import CloudInit
from agent.host.shutdown import Shutdown
from agent.host.units_state import UnitState, journal_lines, unit_states
from agent.redaction import SECRETS
from agent.retry import retry
from agent.state.run import Run
from agent.state.warning import warn
from agent.steps.action import Action, Context, Skip
from agent.steps.options import LINE, option
from agent.userdata.account import records_for
from agent.userdata.units import Intent, essential_units, intent_of, is_unsettled, judge_units

CODE = "unit_failed"
START_SECONDS = 60
SPARE_SECONDS = 5  # The wait ends this long before the run's deadline, so that it never fails the run by itself.
PAUSE_SECONDS = 0.5
JOURNAL_LINES = 200
JOURNAL_SECONDS = 5
MOST_WARNINGS = 8
_JUDGED_UNITS = ("*.service", "*.socket", "*.mount")


@dataclass(frozen=True)
class CheckUnits(Action):
    """No config names this kind. It fails if a unit that the userdata starts or configures has failed."""

    local = True

    units: str = option(LINE, "Nothing: it is the userdata that names them.")

    def apply(self, context: Context) -> bool:
        run = context.launch
        assert run
        intent = _intent(run)
        units = _states(_JUDGED_UNITS, context.deadline)
        essential = essential_units(units, intent)
        has_waited = _await_starts(run, [unit for unit in units if unit.Id in essential], context)
        if has_waited:
            units = _states(_JUDGED_UNITS, context.deadline)
            essential = essential_units(units, intent)
        _heed_shutdown(run)

        is_codedeploy_declared = run.request.listening.codedeploy
        problems = list(
            judge_units(units, essential, ignored=run.request.ignore, is_codedeploy_declared=is_codedeploy_declared)
        )
        warnings = [problem for problem in problems if not problem.is_failure]
        for problem in warnings[:MOST_WARNINGS]:
            warn(run, "host_warning", problem.message)

        failures = [problem for problem in problems if problem.is_failure]
        if failures:
            name = failures[0].unit.Id
            show_journal(name, context)
            hint = f"if the host works without it, add --ignore {name}"
            raise AgentError(CODE, "; ".join(problem.message for problem in failures), hint)
        return False


def show_journal(unit: str, context: Context) -> None:
    """The journal goes in the step's log and not in the reason, which anyone on the host may read."""
    lines = journal_lines(f"--unit={unit}", JOURNAL_LINES, Deadline(JOURNAL_SECONDS)).encode()
    SECRETS.hide_traced(lines)
    context.output(lines)


def _intent(run: Run) -> Intent:
    """A path that the userdata names counts only if it has changed, as the script may only read it."""
    records = records_for(run.record, CloudInit(run.machine.layout))
    intent = intent_of(records.parts or (), records.config)
    return intent._replace(paths=[path for path in intent.paths if _has_changed(Path(path), records.began_at)])


def _has_changed(path: Path, since: float) -> bool:
    with contextlib.suppress(OSError, ValueError):
        files = list(path.iterdir()) if path.is_dir() else []
        return any(os.lstat(file).st_ctime >= since for file in [path, *files])
    return False


def _await_starts(run: Run, essential: list[UnitState], context: Context) -> bool:
    """Such a unit may be ordered after cloud-final, and so be starting only now. Tell whether there was a wait."""
    wait_deadline = context.deadline.at_most(min(START_SECONDS, context.deadline.remaining() - SPARE_SECONDS))
    began = run.clock.now()
    has_waited = False
    while not wait_deadline.stopped() and not shutdown.announced(run.machine.layout):
        unsettled = [unit.Id for unit in essential if is_unsettled(unit, run.clock.now() - began)]
        if not unsettled:
            break
        has_waited = True
        context.progress = f"watching {', '.join(unsettled)}"
        wait_deadline.sleep(PAUSE_SECONDS)
        essential = _states(tuple(unit.Id for unit in essential), context.deadline)
    context.deadline.check()
    return has_waited


def _heed_shutdown(run: Run) -> None:
    """A system that is going down stops its units, so their states say nothing."""
    begun = shutdown.begun(run.machine.layout)
    if begun is Shutdown.POWER_OFF:
        run.note_power_off()
        raise Skip("the host is powering off")
    if begun is Shutdown.REBOOT:
        raise shutdown.going_down()


def _states(units: tuple[str, ...], deadline: Deadline) -> list[UnitState]:
    return retry(lambda: unit_states(units, deadline), deadline)
