"""Keeps cfn-signal from contradicting a launch that covers the same userdata.

It logs its signal and then looks at the launch. The launch stores its verdict and then reads that log.
So at least one of them sees the other.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from agent.cfn.logs import LogFile
from agent.errors import AgentError, Transient
from agent.host.durable import sync_path
from agent.host.layout import Layout
from agent.logs import console
from agent.promise import bounds
from agent.promise.phases import LAUNCH
from agent.promise.record import FAILED
from agent.state.cfn_signals import NOT_SENT, WORDS, Sent
from agent.state.store import Store


@contextlib.contextmanager
def announced(layout: Layout, signal: Sent) -> Iterator[str]:
    """Yields the status to send."""
    log = LogFile(layout, layout.cfn_log.name)
    log.note("debug", WORDS.format(*signal))
    with contextlib.suppress(OSError):
        sync_path(layout.cfn_log)
    if signal.status == "SUCCESS" and _has_launch_failed(layout):
        log.note("debug", NOT_SENT)
        signal = signal._replace(status="FAILURE")
        log.note("debug", WORDS.format(*signal))
        console.write("warning: the launch has failed already, so FAILURE is sent; see bootstrap-agent status")
    try:
        yield signal.status
    except AgentError as error:
        if not isinstance(error, Transient):  # else it may have arrived
            log.note("debug", NOT_SENT)
        raise


def _has_launch_failed(layout: Layout) -> bool:
    """Within the hour. A later signal, as from cfn-hup, is about another update."""
    store = Store(layout, LAUNCH)
    with contextlib.suppress(OSError):
        record, request = store.peek(), store.request()
        if record and request and record.state == FAILED and request.after_cloud_init:
            return time.time() < record.started_at + record.seconds + bounds.DELIVERY
    return False
