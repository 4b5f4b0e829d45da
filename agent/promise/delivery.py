"""Sending a verdict: who is tried next, when to try again, and when to stop."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from agent.promise import bounds
from agent.promise.phases import PHASES, TERMINATION_HOOK
from agent.promise.record import FAILED, PENDING, UNDELIVERED, UNKNOWN, Record, Signal

NEWS = ("evidence", "cloudformation", "wait_handle")  # These are out of reach once the instance is gone.
_REMOVERS = ("lifecycle", "health")  # These can end the instance.
# Under `--report-only` these alone are told, as they only keep a record. A listener that is added later is left out.
_RECORDERS = ("codedeploy", "console", "evidence")
REPORT = "report"  # This listener takes the place of all the others.
_JUST_BEFORE = 1  # A try that ended within this many seconds of a removal need not be made again.

# The first and the longest pause between two tries, in seconds.
_PAUSES_WHILE_PENDING = (0.2, 4)
_PAUSES_WHILE_NOT_FOUND = (1, 10)
_LONGEST_LATE_PAUSE = 20
_LONGEST_NAMED_PAUSE = bounds.DELIVERY_LEASE / 6  # The lease is renewed only between two tries.


class Answer(NamedTuple):
    state: str
    detail: str = ""
    retry_for: float = 0  # The tries go on until this long after the first.
    refused: bool = False  # The listener is there and said no, so waiting for it helps no one.
    pause: float = 0  # The listener may name the seconds until the next try.


class Tries(NamedTuple):
    """One open signal, as this process has tried it. A process that takes over starts afresh, and so in order."""

    target: str
    removes: bool  # Whether this signal can end the instance.
    made: int = 0
    first_at: float = 0  # When the first try began.
    last_at: float = 0  # When the last try ended.
    due_at: float = 0  # When the next may begin.
    answer: Answer = Answer(PENDING)

    @property
    def has_head_start(self) -> bool:
        """Whether the listeners after this one still wait for it."""
        return self.answer.state == PENDING and self.last_at - self.first_at < bounds.HEAD_START


def outbox(phase: str, state: str, undeclared: Collection[str], *, report_only: bool) -> tuple[Signal, ...]:
    """The signals that a verdict owes, in order."""
    listeners = PHASES[phase].on_failure if state == FAILED else PHASES[phase].on_success
    if report_only:
        listeners = _for_report(listeners)
    return tuple(Signal(target) for target in listeners if target not in undeclared)


def _for_report(listeners: tuple[str, ...]) -> tuple[str, ...]:
    recorders = tuple(target for target in listeners if target in _RECORDERS)
    if recorders == listeners:
        return listeners

    # The report comes before the console and the evidence, so that they show its warnings.
    markers = tuple(target for target in recorders if target == "codedeploy")
    others = tuple(target for target in recorders if target != "codedeploy")
    return (*markers, REPORT, *others)


def untried(record: Record) -> list[Tries]:
    ends_instance = record.state == FAILED or PHASES[record.phase].hook == TERMINATION_HOOK
    waiting = []
    for signal in record.signals:
        if signal.open:
            waiting.append(Tries(signal.target, removes=ends_instance and signal.target in _REMOVERS))
    return waiting


def next_try(waiting: Sequence[Tries], now: float) -> tuple[Tries, float]:
    """Who is next, and when. A failure is reported before any try that can remove the instance."""
    chosen = _next_in_order(waiting)
    if not chosen.removes:
        return chosen, chosen.due_at

    news = [tries for tries in waiting if tries.target in NEWS]
    # Before a removal, news gets the whole of its head start, even if it was refused.
    with_head_start = [tries for tries in news if tries.has_head_start]
    if with_head_start:
        soonest = _soonest(with_head_start)
        return soonest, soonest.due_at

    for tries in news:
        if _needs_last_try(tries, chosen, now):
            return tries, chosen.due_at
    return chosen, chosen.due_at


def _next_in_order(waiting: Sequence[Tries]) -> Tries:
    """Each listener has a head start on those after it, so that a dead one blocks no other for long."""
    for tries in waiting:
        if tries.has_head_start and not tries.answer.refused:
            return tries
    return _soonest(waiting)


def _soonest(waiting: Sequence[Tries]) -> Tries:
    return min(waiting, key=lambda tries: tries.due_at)


def _needs_last_try(news: Tries, removal: Tries, now: float) -> bool:
    """News gets one more try before each try at removal. A listener that was not found is looked for just before."""
    if news.answer.state == PENDING:
        # The news is owed another try only if the removal has been tried since its last one.
        return news.last_at < removal.last_at

    removal_at = max(now, removal.due_at)
    return news.last_at < removal_at - _JUST_BEFORE


def after_hibernation(waiting: Sequence[Tries]) -> list[Tries]:
    """The clock stood still, but a listener that was not found may have come since. So its last try counts as old."""
    updated = []
    for tries in waiting:
        was_not_found = tries.answer.state != PENDING
        if tries.target in NEWS and was_not_found:
            updated.append(tries._replace(last_at=-math.inf))
        else:
            updated.append(tries)
    return updated


def time_allowed(tries: Tries) -> float:
    """The seconds that the next try may take."""
    return bounds.CALL if tries.has_head_start else bounds.SLOW_CALL


def after_try(tries: Tries, answer: Answer, began: float, ended: float, jitter: float) -> Tries:
    """Count a try that got that answer, and set the time of the next."""
    is_found_late = tries.answer.state != PENDING and answer.state == PENDING
    if tries.made == 0 or is_found_late:  # The head start begins now.
        tries = tries._replace(first_at=began)
    tries = tries._replace(made=tries.made + 1, last_at=ended, answer=answer)

    due_at = ended + _pause_after(tries, jitter)
    if tries.has_head_start:
        due_at = min(due_at, tries.first_at + bounds.HEAD_START)
    return tries._replace(due_at=due_at)


def _pause_after(tries: Tries, jitter: float) -> float:
    if tries.answer.pause:
        return min(tries.answer.pause, _LONGEST_NAMED_PAUSE)

    first, longest = _PAUSES_WHILE_PENDING if tries.answer.state == PENDING else _PAUSES_WHILE_NOT_FOUND
    # The tries are brisk only while `run` may be waiting, as a whole fleet may be retrying.
    if tries.last_at - tries.first_at > bounds.PATIENCE:
        longest = _LONGEST_LATE_PAUSE
    return bounds.backoff(tries.made, first, longest, jitter)


def signal_after(tries: Tries, deliver_until: float) -> Signal:
    """The signal to store after those tries."""
    answer = tries.answer
    wants_retry = tries.last_at - tries.first_at < answer.retry_for
    is_open = wants_retry and tries.last_at < deliver_until
    is_given_up = answer.state == PENDING and not is_open
    state = UNDELIVERED if is_given_up else answer.state
    return Signal(tries.target, state, answer.detail, open=is_open)


def is_anyone_waiting(waiting: Sequence[Tries]) -> bool:
    """Whether `run` has a reason to stay. Listeners that refuse, or were not found, are left to the guard."""
    for tries in waiting:
        may_yet_accept = tries.answer.state == PENDING and not tries.answer.refused
        if tries.has_head_start or may_yet_accept:
            return True
    return False


def never_told(signal: Signal) -> bool:
    """Whether a second `run` tries it afresh. It never tries the removal: by now someone may be using the instance."""
    return signal.state in (UNDELIVERED, UNKNOWN) and signal.target != "health"
