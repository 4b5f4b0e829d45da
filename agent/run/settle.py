"""The one way a run ends, for the runner and the guard alike. It can be repeated."""

from __future__ import annotations

from agent.deadline import Deadline
from agent.promise import bounds
from agent.promise.record import RUNNING
from agent.promise.verdict import Proof
from agent.run.parts import Parts
from agent.signals.delivery import Delivery
from agent.signals.discovery import Discovery
from agent.state.run import Run


def settle(parts: Parts, run: Run, discovery: Discovery, proof: Proof | None, patience: Deadline) -> Delivery:
    """Store the verdict if there is none, then deliver until no one is known to wait, or patience ends."""
    if run.record.state == RUNNING or proof:
        run.decide(proof or Proof())
        parts.announce(run.record)
    parts.publish(run.record)

    delivery = Delivery(run, discovery, parts)
    delivery.tell_those_waiting(patience.at_most(bounds.PATIENCE))
    return delivery
