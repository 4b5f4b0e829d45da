"""What comes after the signals: the fingerprint of what was applied, and the run's line. Neither can fail the run."""

from __future__ import annotations

import contextlib
import copy
import threading

from agent.config.loader import Document
from agent.config.plan import Plan
from agent.config.scope import Scope
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.inputs.configs import Config
from agent.inputs.names import Names
from agent.inputs.snapshot import Snapshot, take_snapshot
from agent.inputs.survey import Survey
from agent.logs import log
from agent.promise.phases import LAUNCH, LAUNCH_HOOK, RERUN
from agent.promise.record import FAILED, SUCCEEDED
from agent.retry import retry
from agent.signals.evidence import put_line
from agent.state.run import Run
from agent.state.view import publish

SURVEY_SECONDS = 10  # For the inputs of skipped steps and of later phases, which the run has not read.
SURVEY_GRACE_SECONDS = 5
LINE_SECONDS = 5


def note_fingerprint(run: Run, plan: Plan, documents: dict[str, Document], scope: Scope) -> str:
    """Work out the fingerprint, and store it if the run has succeeded. It is empty if there is none to be had.

    That of a failed run goes only in its line of evidence, where it tells one release's failures from another's.
    """
    if not _wants_fingerprint(run):
        return ""
    fingerprint = ""

    def work() -> None:
        nonlocal fingerprint
        try:
            snapshot = _take_snapshot(plan, documents, scope)
            fingerprint = snapshot.fingerprint
            if run.record.state == SUCCEEDED:
                run.save_private("inputs", snapshot._asdict())
                run.note_fingerprint(snapshot.fingerprint)
                publish(run.machine, run.record)
        except Exception:
            log.debug("fingerprint_failed", exc_info=True)

    # The work is done in a thread, as a name server or a template can outlast a deadline.
    thread = threading.Thread(target=work, daemon=True)
    with contextlib.suppress(RuntimeError):  # No thread can be started.
        thread.start()
        thread.join(SURVEY_SECONDS + SURVEY_GRACE_SECONDS)
    return fingerprint


def write_evidence_line(run: Run, scope: Scope, fingerprint: str) -> None:
    """Write the run's line in the evidence bucket. That of a failure is there already, and gains its fingerprint."""
    listening = run.request.listening
    if not listening.evidence:
        return
    is_good_boot = run.record.state == SUCCEEDED and run.phase.hook == LAUNCH_HOOK
    reports_success = is_good_boot and (listening.evidence_successes or run.record.report_only)
    completes_failure = run.record.state == FAILED and bool(fingerprint)
    if not (reports_success or completes_failure):
        return

    deadline = Deadline(LINE_SECONDS)
    try:
        retry(lambda: put_line(run, scope.aws, deadline, fingerprint), deadline)
    except (AgentError, OSError, ImportError) as error:
        log.warning("line_not_written", error=str(error))


def _wants_fingerprint(run: Run) -> bool:
    if run.record.phase not in (LAUNCH, RERUN):
        return False
    if run.request.init:  # cfn-hup is what follows a stack's metadata.
        return False
    if run.request.part:  # A part of a config is not the config.
        return False
    return run.record.state == SUCCEEDED or run.record.has_told("evidence")


def _take_snapshot(plan: Plan, documents: dict[str, Document], scope: Scope) -> Snapshot:
    config = Config(plan, documents)
    survey_scope = copy.copy(scope)
    survey_scope.deadline = Deadline(SURVEY_SECONDS)
    survey = Survey(config, Names(survey_scope))

    snapshot = take_snapshot(config, survey, survey_scope)
    for gap in snapshot.gaps:
        log.debug("fingerprint_gap", detail=gap)
    return snapshot
