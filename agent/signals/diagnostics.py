"""Gathers what may explain a failure, for the summary and the evidence. Nothing in it can hold up a signal for long."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from agent.aws.connection import Aws
from agent.aws.known_secrets import relearn
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.host import symptoms
from agent.host.cloud_init import CloudInit
from agent.host.symptoms import Symptom
from agent.logs import log
from agent.redaction import SECRETS
from agent.state.run import Run
from agent.terminal import printable, printable_output
from agent.userdata.secrets import hide_written_secrets

SECONDS = 2


def gather(run: Run, aws: Aws) -> None:
    """In a thread, as a file or a command can hang. With no thread to spare, the failure goes without."""
    found: list[Symptom] = []
    deadline, done = run.machine.deadline(SECONDS), list[bool]()

    def work() -> None:
        try:
            for symptom in _symptoms(run, aws, deadline):
                title = printable(SECRETS.mask(symptom.title))
                text = printable_output(SECRETS.mask(symptom.text))
                found.append(symptom._replace(title=title, text=text))
        except Exception:
            log.debug("diagnostics_error", exc_info=True)
        finally:
            done.append(True)

    with contextlib.suppress(RuntimeError):
        run.machine.in_background(work)
        is_done = run.clock.wait(lambda: done, SECONDS)
        cut = [] if is_done else [Symptom("the rest", f"left out, as it took over {SECONDS} s")]
        run.store.save_diagnostics([*found, *cut])


def _symptoms(run: Run, aws: Aws, deadline: Deadline) -> Iterator[Symptom]:
    machine, record = run.machine, run.record
    # A health report begins only after the trouble, and a run's clock is set back at a reboot.
    since = record.origin if run.phase.sections and not record.began_before(machine.boot_id()) else 0
    yield from symptoms.of_machine(machine.layout, since)
    if SECRETS.is_complete is None:  # in the guard, and in a phase with no steps of its own
        relearn(aws, machine.layout, deadline)
    if not SECRETS.is_complete:
        yield Symptom("journals and files", "left out, as an earlier process had secrets that could not be masked now")
        return
    hide_written_secrets(CloudInit(machine.layout))
    yield from symptoms.of_logs(machine.layout, run.request.listening.evidence_files)
    with contextlib.suppress(AgentError, OSError):
        if machine.has_units():
            yield from symptoms.of_units(since, deadline)
