"""What comes after the signals: the fingerprint of what was applied, and the run's line. Neither can fail the run."""

from __future__ import annotations

import contextlib
import copy
import threading
from typing import TYPE_CHECKING

from agent.config.scope import Scope
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.logs import log
from agent.promise.phases import LAUNCH, LAUNCH_HOOK, RERUN
from agent.promise.record import FAILED, SUCCEEDED
from agent.retry import retry
from agent.signals.evidence import put_line
from agent.state.run import Run
from agent.state.view import publish

if TYPE_CHECKING:
    from agent.config.loader import Document
    from agent.config.plan import Plan

LOOK_SECONDS = 10  # for the inputs of skipped steps and of later phases, which the run has not read
LINE_SECONDS = 5


def note_fingerprint(run: Run, plan: Plan, documents: dict[str, Document], scope: Scope) -> str:
    """That of a failed run goes only in its line, where it tells one release's failures from another's."""
    found = []

    def note() -> None:
        try:
            from agent.inputs.configs import Config
            from agent.inputs.names import Names
            from agent.inputs.snapshot import take_snapshot
            from agent.inputs.survey import Survey

            config, looking = Config(plan, documents), copy.copy(scope)
            looking.deadline = Deadline(LOOK_SECONDS)
            snapshot = take_snapshot(config, Survey(config, Names(looking)), looking)
            for gap in snapshot.gaps:
                log.debug("fingerprint_gap", detail=gap)
            found.append(snapshot.fingerprint)
            if run.record.state == SUCCEEDED:
                run.save_private("inputs", snapshot._asdict())
                run.note_fingerprint(snapshot.fingerprint)
                publish(run.machine, run.record)
        except Exception:
            log.debug("fingerprint_failed", exc_info=True)

    is_wanted = run.record.state == SUCCEEDED or run.record.has_told("evidence")
    # cfn-hup is what follows a stack's metadata; and a part of a config is not the config.
    if not is_wanted or run.record.phase not in (LAUNCH, RERUN) or run.request.init or run.request.part:
        return ""
    # In a thread, as a name server or a template can outlast a deadline.
    looker = threading.Thread(target=note, daemon=True)
    with contextlib.suppress(RuntimeError):
        looker.start()
        looker.join(LOOK_SECONDS + 5)
    return "".join(found)


def leave_line(run: Run, scope: Scope, fingerprint: str) -> None:
    """A failure's is there already, and only gains its fingerprint."""
    listening, state = run.request.listening, run.record.state
    is_good_boot = state == SUCCEEDED and run.phase.hook == LAUNCH_HOOK and listening.evidence_successes
    if listening.evidence and (is_good_boot or (state == FAILED and fingerprint)):
        deadline = Deadline(LINE_SECONDS)
        try:
            retry(lambda: put_line(run, scope.aws, deadline, fingerprint), deadline)
        except (AgentError, OSError, ImportError) as error:
            log.warning("line_not_written", error=str(error))
