"""Notes what a run that succeeded has applied. It comes after the signals, and nothing in it can fail the run."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Mapping

from agent.config.loader import Document
from agent.config.plan import Plan
from agent.config.scope import Scope
from agent.deadline import Deadline
from agent.logs import log
from agent.promise.phases import LAUNCH, RERUN
from agent.promise.record import SUCCEEDED
from agent.state.run import Run
from agent.state.view import publish

LOOK_SECONDS = 10  # for the inputs of skipped steps and of later phases, which the run has not read


def note_fingerprint(run: Run, plan: Plan, documents: Mapping[str, Document], scope: Scope) -> None:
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
            run.save_private("inputs", snapshot._asdict())
            run.note_fingerprint(snapshot.fingerprint)
            publish(run.machine, run.record)
        except Exception:
            log.debug("fingerprint_failed", exc_info=True)

    if run.record.state != SUCCEEDED or run.record.phase not in (LAUNCH, RERUN):
        return
    if run.request.init:  # cfn-hup is what follows a stack's metadata
        return
    # In a thread, as a name server or a template can outlast a deadline.
    looker = threading.Thread(target=note, daemon=True)
    with contextlib.suppress(RuntimeError):
        looker.start()
        looker.join(LOOK_SECONDS + 5)
