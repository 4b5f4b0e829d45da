"""Tells the log, the console and systemd of a verdict."""

from __future__ import annotations

from agent.host import systemd
from agent.host.layout import Layout
from agent.logs import console, log
from agent.promise.record import Record
from agent.state.summary import Summary
from agent.terminal import wants_colour


def announce(layout: Layout, record: Record) -> None:
    systemd.show_status(record.state + (f": {record.reason.message}" if record.reason else ""))
    if record.reason:
        # The person gets one message, laid out for reading. The file and the journal get the fields.
        log.error("run_failed", **{key: value for key, value in record.reason._asdict().items() if value})
        console.write(Summary(layout, colour=wants_colour(2)).error(record.reason._asdict()))
    else:
        log.info("run_succeeded", seconds=round(record.seconds, 2))
