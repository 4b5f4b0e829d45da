"""Notes what a run that succeeded has applied. It comes after the signals, and nothing in it can fail the run."""

from __future__ import annotations

import copy
import threading
from collections.abc import Mapping

from agent.config.loader import Document
from agent.config.plan import Plan
from agent.config.scope import Scope
from agent.deadline import Deadline
from agent.logs import log
from agent.state.ledger import Ledger
from agent.state.record import LAUNCH, RERUN, SUCCEEDED

LOOK_SECONDS = 10  # for the inputs of skipped steps and of later phases, which the run has not read


def note_fingerprint(ledger: Ledger, plan: Plan, documents: Mapping[str, Document], scope: Scope) -> None:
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
            ledger.save_private("inputs", snapshot._asdict())
            ledger.update(fingerprint=snapshot.fingerprint)
            ledger.publish()
        except Exception:
            log.debug("fingerprint_failed", exc_info=True)

    # A rehearsal's versions are made up, and it leaves the web alone.
    if ledger.record.state != SUCCEEDED or ledger.record.phase not in (LAUNCH, RERUN) or ledger.layout.rehearsal:
        return
    if ledger.request.init:  # cfn-hup is what follows a stack's metadata
        return
    # In a thread, as a socket that hangs outlasts a deadline.
    looker = threading.Thread(target=note, daemon=True)
    looker.start()
    looker.join(LOOK_SECONDS + 5)
