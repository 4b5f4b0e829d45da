"""Who is told of each verdict, in which order, and the retries that get it there."""

from __future__ import annotations

import contextlib
import threading
import time

import tenacity

from agent.aws.connection import Aws
from agent.deadline import Deadline
from agent.errors import Denied, Stopped, Transient, explain
from agent.logs import log
from agent.redaction import SECRETS
from agent.retry import backoff
from agent.signals.cloudformation import CloudFormation
from agent.signals.codedeploy import CodeDeploy
from agent.signals.console import SerialConsole
from agent.signals.discovery import Discovery
from agent.signals.evidence import Evidence
from agent.signals.health import Health
from agent.signals.lifecycle import Lifecycle
from agent.signals.listener import DELIVERY_SECONDS, Answer, Listener
from agent.signals.wait_handle import WaitHandle
from agent.state import record as states
from agent.state.ledger import Ledger
from agent.state.record import FAILED, PENDING, SUCCEEDED, UNDELIVERED, Signal
from agent.state.request import Listening
from agent.terminal import shorten

HEAD_START_SECONDS = 10
LISTENERS: dict[str, type[Listener]] = {
    kind.target: kind for kind in (CodeDeploy, SerialConsole, Evidence, CloudFormation, WaitHandle, Lifecycle, Health)
}
_GOOD_NEWS = ("lifecycle", "cloudformation", "wait_handle")
# Whatever destroys the instance comes last.
_BAD_NEWS = ("console", "evidence", "cloudformation", "wait_handle", "lifecycle", "health")
_ORDER = {
    states.LAUNCH: (("codedeploy", *_GOOD_NEWS), ("codedeploy", *_BAD_NEWS)),
    states.ON_SERVICE: (_GOOD_NEWS, _BAD_NEWS),
    states.ON_TERMINATE: (("lifecycle",), ("console", "evidence", "lifecycle")),
    states.RELEASE: (("lifecycle",), ("lifecycle",)),
    states.HEALTH: ((), ("console", "evidence", "health")),
}


def outbox(phase: str, listening: Listening) -> dict[str, tuple[str, ...]]:
    """The listeners to tell, for each verdict."""
    undeclared = {name for name in ("wait_handle", "evidence") if not getattr(listening, name)}
    orders = zip((SUCCEEDED, FAILED), _ORDER.get(phase, ((), ())))
    return {verdict: tuple(t for t in targets if t not in undeclared) for verdict, targets in orders}


class Delivery:
    """A thread for each listener, so that a dead one blocks no other."""

    def __init__(self, ledger: Ledger, aws: Aws, discovery: Discovery) -> None:
        self._ledger, self._began = ledger, time.monotonic()
        self._hour = Deadline(ledger.record.deliver_until - time.monotonic())
        self._listeners = [LISTENERS[s.target](ledger, aws, discovery) for s in ledger.record.signals if s.open]
        self._changed = threading.Condition()
        self._answers: dict[str, Answer] = {}
        self._refused_since: dict[str, float] = {}
        self._finished: set[str] = set()

    def run(self, patience: Deadline) -> None:
        """Start every listener, and return as soon as none is known to be waiting."""
        for listener in self._listeners:
            if listener.target not in ("codedeploy", "console"):
                # On a starved machine, loading could use up the head start, and the removal overtake the news.
                with contextlib.suppress(Exception):
                    listener.aws.load_signal_clients(s3=listener.target == "evidence")
            threading.Thread(target=self._pursue, args=[listener], daemon=True).start()
            self._wait([listener], patience.at_most(HEAD_START_SECONDS), refusal_seconds=0)
        self._wait(self._listeners, patience, refusal_seconds=HEAD_START_SECONDS)

    def finish(self, patience: Deadline) -> None:
        """Stay for the retries and the second looks."""
        self._wait(self._listeners, patience, refusal_seconds=None)

    def _wait(self, listeners: list[Listener], deadline: Deadline, refusal_seconds: float | None) -> None:
        def is_settled(target: str) -> bool:
            if target in self._finished or refusal_seconds is None or target not in self._answers:
                return target in self._finished
            refused_for = time.monotonic() - self._refused_since.get(target, float("inf"))
            return self._answers[target].state != PENDING or refused_for >= refusal_seconds

        with self._changed:
            while not deadline.stopped() and not all(is_settled(listener.target) for listener in listeners):
                self._changed.wait(min(0.5, deadline.remaining()))

    def _pursue(self, listener: Listener) -> None:
        def attempt() -> bool:
            answer = self._attempt(listener)
            again = listener.seconds_since("start") < answer.retry_for and not self._hour.stopped()
            self._record(listener.target, answer, again)
            return again

        def pause(state: tenacity.RetryCallState) -> float:
            # Brisk only while `run` may be waiting: a whole fleet may be retrying.
            if self._answers[listener.target].state != PENDING:
                return backoff(1, 10)(state)
            return backoff(0.2, 4 if listener.seconds_since("start") < 60 else 20)(state)

        listener.seconds_since("start")
        tenacity.Retrying(retry=tenacity.retry_if_result(bool), wait=pause)(attempt)

    @staticmethod
    def _attempt(listener: Listener) -> Answer:
        try:
            return listener.send(Deadline(60))
        except (Transient, Stopped) as error:
            return Answer(PENDING, error.message, DELIVERY_SECONDS)
        except Denied as error:  # a new policy takes a while to apply, and a person may yet mend it
            return Answer(PENDING, error.message, DELIVERY_SECONDS, refused=True)
        except Exception as error:
            log.debug("signal_error", target=listener.target, exc_info=True)
            return Answer(PENDING, explain(error, "signal_failed").message, 30, refused=True)

    def _record(self, target: str, answer: Answer, again: bool) -> None:
        state = UNDELIVERED if answer.state == PENDING and not again else answer.state
        detail = shorten(SECRETS.mask(answer.detail), 600)
        news = self._ledger.update_signal(Signal(target, state, detail, again))
        if news and target != "console":
            report = log.info if state in (states.DELIVERED, states.NOT_NEEDED) else log.warning
            report(f"signal_{state}", target=target, detail=detail)
        with self._changed:
            self._answers[target] = answer
            if answer.refused:
                self._refused_since.setdefault(target, time.monotonic())
            if not again:
                self._finished.add(target)
            self._changed.notify_all()
        if news and time.monotonic() - self._began > 0.5:  # a quick delivery is published once, at its end
            self._ledger.publish()
