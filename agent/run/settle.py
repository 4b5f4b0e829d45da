"""The one way a run ends, for the runner and the guard alike. It can be repeated."""

from __future__ import annotations

import time

from agent.aws.connection import Aws
from agent.deadline import Deadline
from agent.host import process, systemd
from agent.host.identity import boot_id
from agent.logs import console, log
from agent.signals.discovery import Discovery
from agent.signals.listener import DELIVERY_SECONDS
from agent.signals.outbox import Delivery, outbox
from agent.state.ledger import Ledger
from agent.state.record import RUNNING, Reason
from agent.state.summary import Summary
from agent.state.view import blame
from agent.terminal import wants_colour

# A runner delivers for 60 s at most. One that holds the lock much longer than that is frozen.
FROZEN_DELIVERY_SECONDS = 90


def settle(ledger: Ledger, aws: Aws, discovery: Discovery, reason: Reason | None, patience: Deadline) -> Delivery:
    """Store the verdict if there is none, then deliver until no one is known to wait or patience ends."""
    now, boot = time.monotonic(), boot_id(ledger.layout)
    clock = {
        "delivery_boot": boot,
        "deliver_until": now + DELIVERY_SECONDS,
        "kill_at": now + FROZEN_DELIVERY_SECONDS,
    }
    if ledger.record.state == RUNNING:
        ledger.decide(reason, outbox(ledger.record.phase, ledger.request.listening), queued=False, **clock)
        _announce(ledger)
    elif ledger.record.owes and ledger.record.delivery_boot != boot:  # time powered off does not count
        ledger.update(**clock)
    ledger.publish()
    delivery = Delivery(ledger, aws, discovery)
    delivery.run(patience)
    ledger.publish()
    return delivery


def reason_for_orphan(ledger: Ledger, reason: Reason) -> Reason:
    """End what a dead runner left running. A step that it had seen fail stays the reason."""
    process.kill_registered(ledger.store.runtime / "commands")
    steps = ledger.store.known_steps()
    failed = (step.reason for step in steps if step.reason and not step.ignored and step.reason.code != "stopped")
    return ledger.request.refusal or next(failed, None) or blame(reason, steps)


def _announce(ledger: Ledger) -> None:
    record = ledger.record
    systemd.show_status(record.state + (f": {record.reason.message}" if record.reason else ""))
    if record.reason:
        # The person gets one message, laid out for reading. The file and the journal get the fields.
        log.error("run_failed", **{key: value for key, value in record.reason._asdict().items() if value})
        console.write(Summary(ledger.layout, colour=wants_colour(2)).error(record.reason._asdict()))
    else:
        log.info("run_succeeded", seconds=round(record.seconds, 2))
