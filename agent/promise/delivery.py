"""Sending a verdict: who is tried next, when to try again, and when to stop."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from agent.promise import bounds
from agent.promise.phases import PHASES, TERMINATION_HOOK
from agent.promise.record import FAILED, PENDING, UNDELIVERED, UNKNOWN, Record, Signal

NEWS = ("evidence", "cloudformation", "wait_handle")  # these are out of reach once the instance is gone


class Answer(NamedTuple):
    state: str
    detail: str = ""
    retry_for: float = 0  # keep trying until this long after the first try
    refused: bool = False  # the listener is there and said no, so waiting for it helps no one


class Tries(NamedTuple):
    """One open signal, as this process has tried it. A process that takes over starts afresh, and so in order."""

    target: str
    removes: bool
    made: int = 0
    first_at: float = 0
    last_at: float = 0  # when the last one ended
    due_at: float = 0
    answer: Answer = Answer(PENDING)

    @property
    def has_head_start(self) -> bool:
        return self.answer.state == PENDING and self.last_at - self.first_at < bounds.HEAD_START


def outbox(phase: str, state: str, undeclared: Collection[str]) -> tuple[Signal, ...]:
    listeners = PHASES[phase].on_failure if state == FAILED else PHASES[phase].on_success
    return tuple(Signal(target) for target in listeners if target not in undeclared)


def untried(record: Record) -> list[Tries]:
    ends_instance = record.state == FAILED or PHASES[record.phase].hook == TERMINATION_HOOK
    removers = ("lifecycle", "health") if ends_instance else ()
    return [Tries(signal.target, signal.target in removers) for signal in record.signals if signal.open]


def next_try(waiting: Sequence[Tries], now: float) -> tuple[Tries, float]:
    """Who is next, and when. Each has a head start on those after it, so a dead one blocks no other for long."""
    chosen = next((tries for tries in waiting if tries.has_head_start and not tries.answer.refused), None)
    chosen = chosen or min(waiting, key=lambda tries: tries.due_at)
    if chosen.removes:
        news = [tries for tries in waiting if tries.target in NEWS]
        if early := [tries for tries in news if tries.has_head_start]:  # the whole of it, even if it was refused
            chosen = min(early, key=lambda tries: tries.due_at)
        elif stale := [tries for tries in news if _is_stale(tries, chosen, now)]:
            return stale[0], chosen.due_at
    return chosen, chosen.due_at


def _is_stale(news: Tries, removal: Tries, now: float) -> bool:
    """News gets one more try before each try at removal. A listener that was not found is looked for just before."""
    if news.answer.state == PENDING:
        return news.last_at < removal.last_at
    return news.last_at < max(now, removal.due_at) - 1


def after_hibernation(waiting: Sequence[Tries]) -> list[Tries]:
    """The clock stood still, but a listener that was not found may have come since."""
    return [
        tries._replace(last_at=-math.inf) if tries.target in NEWS and tries.answer.state != PENDING else tries
        for tries in waiting
    ]


def time_allowed(tries: Tries) -> float:
    return bounds.CALL if tries.has_head_start else bounds.SLOW_CALL


def after_try(tries: Tries, answer: Answer, began: float, ended: float, jitter: float) -> Tries:
    is_found_late = tries.answer.state != PENDING and answer.state == PENDING  # its head start begins now
    first_at = began if is_found_late or not tries.made else tries.first_at
    tries = Tries(tries.target, tries.removes, tries.made + 1, first_at, ended, 0, answer)
    # Brisk only while `run` may be waiting: a whole fleet may be retrying.
    first, longest = (0.2, 4) if answer.state == PENDING else (1, 10)
    if ended - first_at > bounds.PATIENCE:
        longest = 20
    due_at = ended + bounds.backoff(tries.made, first, longest, jitter)
    return tries._replace(due_at=min(due_at, first_at + bounds.HEAD_START) if tries.has_head_start else due_at)


def signal_after(tries: Tries, deliver_until: float) -> Signal:
    """What to store."""
    answer = tries.answer
    again = tries.last_at - tries.first_at < answer.retry_for and tries.last_at < deliver_until
    state = UNDELIVERED if answer.state == PENDING and not again else answer.state
    return Signal(tries.target, state, answer.detail, again)


def is_anyone_waiting(waiting: Sequence[Tries]) -> bool:
    """Whether `run` has a reason to stay. Second looks, and those who refuse, are left to the guard."""
    return any(
        tries.has_head_start or (tries.answer.state == PENDING and not tries.answer.refused) for tries in waiting
    )


def never_told(signal: Signal) -> bool:
    """Whether a second `run` tries it afresh. Never the removal: by now someone may be using the instance."""
    return signal.state in (UNDELIVERED, UNKNOWN) and signal.target != "health"
