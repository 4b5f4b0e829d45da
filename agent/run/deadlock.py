"""Sees that a command would wait for a run that is itself waiting for that command."""

from __future__ import annotations

import signal

from agent.host.identity import ancestors
from agent.host.machine import Machine
from agent.promise.record import RUNNING
from agent.state.request import Request
from agent.state.run import CLOUD_INIT, awaited_kind
from agent.state.store import Store


def is_called_by_a_step(machine: Machine, store: Store) -> bool:
    record = store.peek()
    if not record or record.state != RUNNING or _is_in_background():
        return False
    return record.owner.pid in ancestors() and machine.is_alive(record.owner)


def is_called_by_awaited_userdata(machine: Machine, store: Store) -> bool:
    record = store.peek()
    if not record or _is_in_background():
        return False
    request = store.request() or Request()
    is_awaited = awaited_kind(store, record, request) == CLOUD_INIT
    return is_awaited and machine.is_started_by_cloud_init()


def _is_in_background() -> bool:
    """A script's shell makes a command that ends in `&` ignore SIGQUIT. Nothing waits for such a command."""
    return signal.getsignal(signal.SIGQUIT) == signal.SIG_IGN
