"""Gathers what may explain a failure, for the summary and the evidence. Nothing in it can hold up a signal for long."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from agent.aws.connection import Aws
from agent.aws.known_secrets import mask_stored_secrets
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
    """Store the diagnostics with the run. They are read in a thread, as a file or a command can hang."""
    deadline = run.machine.deadline(SECONDS)
    gathered: list[Symptom] = []
    is_done = False

    def collect() -> None:
        nonlocal is_done
        try:
            for symptom in _symptoms(run, aws, deadline):
                gathered.append(_masked(symptom))
        except Exception:
            log.debug("diagnostics_error", exc_info=True)
        finally:
            is_done = True

    try:
        run.machine.in_background(collect)
    except RuntimeError:
        # There is no thread to spare, so the failure goes without diagnostics.
        return

    was_in_time = run.clock.wait(lambda: is_done, SECONDS)
    sections = list(gathered)  # This is a copy, as the thread may still be adding to the list.
    if not was_in_time:
        sections.append(Symptom("the rest", f"left out, as it took over {SECONDS} s"))
    run.store.save_diagnostics(sections)


def _masked(symptom: Symptom) -> Symptom:
    title = printable(SECRETS.mask(symptom.title))
    text = printable_output(SECRETS.mask(symptom.text))
    return symptom._replace(title=title, text=text)


def _symptoms(run: Run, aws: Aws, deadline: Deadline) -> Iterator[Symptom]:
    machine = run.machine
    since = _start_of_trouble(run)
    yield from symptoms.of_machine(machine.layout, since)

    # The guard has not yet learnt the secrets, and nor has a phase with no steps of its own.
    if SECRETS.is_complete is None:
        mask_stored_secrets(aws, machine.layout, deadline)
    if not SECRETS.is_complete:
        yield Symptom("journals and files", "left out, as an earlier process had secrets that could not be masked now")
        return

    hide_written_secrets(CloudInit(machine.layout))
    yield from symptoms.of_logs(machine.layout, run.request.listening.evidence_files)
    with contextlib.suppress(AgentError, OSError):
        if machine.has_units():
            yield from symptoms.of_units(since, deadline)


def _start_of_trouble(run: Run) -> float:
    """Return the monotonic time from which events may matter. Zero stands for the whole boot."""
    # A run with no steps, such as a health report, begins only after the trouble.
    if not run.phase.sections:
        return 0
    # A run's clock is set back at a reboot.
    if run.record.began_before(run.machine.boot_id()):
        return 0
    return run.record.origin
