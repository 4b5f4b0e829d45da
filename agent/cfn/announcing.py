"""Keeps cfn-signal from contradicting a launch that covers the same userdata.

cfn-signal logs its signal and then reads the launch's record. The launch stores its verdict and then reads
that log. So at least one of them sees the other.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from agent.cfn.logs import LogFile
from agent.errors import AgentError, Transient
from agent.host.cloud_init import CloudInit
from agent.host.durable import sync_path
from agent.host.layout import Layout
from agent.host.machine import this_machine
from agent.logs import console
from agent.promise import bounds
from agent.promise.phases import LAUNCH
from agent.promise.record import FAILED, RUNNING, Record
from agent.redaction import SECRETS
from agent.state.cfn_signals import NOT_SENT, SIGNAL_LOG_LINE, Sent, note_boot
from agent.state.request import Request
from agent.state.store import Store
from agent.terminal import printable
from agent.userdata.account import findings_so_far
from agent.userdata.findings import failures_among


@contextlib.contextmanager
def announced(layout: Layout, signal: Sent) -> Iterator[str]:
    """Log the signal, and yield the status to send. That is FAILURE if the launch contradicts a SUCCESS."""
    note_boot(layout)
    log = LogFile(layout, layout.cfn_log.name)
    log.note("debug", SIGNAL_LOG_LINE.format(*signal))
    with contextlib.suppress(OSError):
        sync_path(layout.cfn_log)

    launch_failure = _why_launch_fails(layout) if signal.status == "SUCCESS" else ""
    if launch_failure:
        log.note("debug", NOT_SENT)
        signal = signal._replace(status="FAILURE")
        log.note("debug", SIGNAL_LOG_LINE.format(*signal))
        warning = f"warning: {launch_failure}, so FAILURE is sent; see bootstrap-agent status"
        console.write(printable(SECRETS.mask(warning)))

    try:
        yield signal.status
    except AgentError as error:
        # After a transient error the signal may have arrived all the same, so its line stands.
        if not isinstance(error, Transient):
            log.note("debug", NOT_SENT)
        raise


def _why_launch_fails(layout: Layout) -> str:
    """The answer is empty unless the launch has failed, or is sure to. One that only reports changes no signal."""
    store = Store(layout, LAUNCH)
    with contextlib.suppress(OSError):
        record = store.peek()
        request = store.request()
        if record is None or request is None:
            return ""
        if record.report_only or not _is_about_this_launch(record, request):
            return ""

        if record.state == FAILED:
            return "the launch has failed already"
        if record.state == RUNNING:
            failures = failures_among(findings_so_far(record, request, CloudInit(layout)))
            if failures:
                return failures[0].message
    return ""


def _is_about_this_launch(record: Record, request: Request) -> bool:
    # A later signal, as from cfn-hup, is about another update.
    if record.state != RUNNING:
        last_delivery = record.started_at + record.seconds + bounds.DELIVERY
        if time.time() > last_delivery:
            return False

    if request.after_cloud_init:
        return True

    # A config may leave the stack to the userdata.
    if not request.listening.cloudformation or record.not_a_launch:
        return False
    return record.boot == this_machine().boot_id()
