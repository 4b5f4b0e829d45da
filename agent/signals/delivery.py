"""Carries out the delivery policy, one try at a time. It starts no thread, as a step may have used them all up."""

from __future__ import annotations

import contextlib

from agent.deadline import Deadline
from agent.errors import Denied, Stopped, Transient, explain, is_our_trouble
from agent.logs import log
from agent.promise import bounds, delivery
from agent.promise.delivery import Answer, Tries
from agent.promise.phases import PHASES
from agent.promise.record import DELIVERED, NOT_NEEDED, PENDING
from agent.redaction import SECRETS
from agent.signals.discovery import Discovery
from agent.signals.listener import Listener, Surroundings
from agent.state.request import Request
from agent.state.run import Run
from agent.terminal import shorten

QUICK_SECONDS = 0.5  # a delivery that takes less is published once, at its end


def load_clients(discovery: Discovery, phase: str, request: Request) -> None:
    """Read now all that this run's signals will need: a step may fill the memory, or delete our site-packages."""
    with contextlib.suppress(Exception):  # the signal itself will say what is wrong
        if PHASES[phase].on_failure:
            discovery.aws.load_signal_clients(s3=bool(request.listening.evidence))


class Delivery:
    def __init__(self, run: Run, discovery: Discovery, surroundings: Surroundings) -> None:
        self._run, self._discovery, self._surroundings = run, discovery, surroundings
        self._waiting = delivery.untried(run.record)
        self._listeners: dict[str, Listener] = {}
        self._began, self._hibernated = run.clock.now(), self._time_hibernated()
        self._is_loaded = self._is_published = False

    def tell_those_waiting(self, patience: Deadline) -> None:
        while delivery.is_anyone_waiting(self._waiting) and self._try_next(patience):
            pass
        self._publish()

    def finish(self, patience: Deadline) -> bool:
        """Stay for the retries and the second looks. False if the run's state was deleted on purpose meanwhile."""
        while self._waiting and self._try_next(patience):
            self._publish()
        return not self._run.store.is_erased()

    def _try_next(self, patience: Deadline) -> bool:
        run = self._run
        tries, due_at = delivery.next_try(self._waiting, run.clock.now())
        patience.sleep(due_at - run.clock.now())
        if patience.stopped() or (tries.made and run.store.is_erased()):
            return False
        if (hibernated := self._time_hibernated()) > self._hibernated + 1:
            self._hibernated, self._waiting = hibernated, delivery.after_hibernation(self._waiting)
            return True
        run.fence()
        if run.record.kill_at - run.clock.now() < bounds.DELIVERY_LEASE / 2:
            run.take_over()
        if not self._is_loaded and tries.target not in ("codedeploy", "console"):  # those two need not wait for it
            load_clients(self._discovery, run.record.phase, run.request)
            self._is_loaded = True
        began, place = run.clock.now(), self._waiting.index(tries)
        answer = self._ask(tries)
        tries = delivery.after_try(tries, answer, began, run.clock.now(), run.machine.jitter())
        self._waiting[place : place + 1] = [tries] if self._note(tries) else []
        return True

    def _time_hibernated(self) -> float:
        return self._run.machine.uptime() - self._run.clock.now()

    def _ask(self, tries: Tries) -> Answer:
        try:
            if tries.target not in self._listeners:
                if not (kind := self._surroundings.listener(tries.target)):
                    return Answer(PENDING, "a later release of the agent named this listener", refused=True)
                self._listeners[tries.target] = kind(self._run, self._discovery, self._surroundings)
            return self._listeners[tries.target].send(self._run.machine.deadline(delivery.time_allowed(tries)))
        except (Transient, Stopped) as error:
            return Answer(PENDING, error.message, bounds.DELIVERY)
        except Denied as error:  # a new policy takes a while to apply, and a person may yet mend it
            return Answer(PENDING, error.message, bounds.DELIVERY, refused=True)
        except Exception as error:
            log.debug("signal_error", target=tries.target, exc_info=True)
            is_passing = is_our_trouble(error) or isinstance(error, ImportError)
            retry_for = bounds.DELIVERY if is_passing else bounds.TOO_EARLY
            return Answer(PENDING, explain(error, "signal_failed").message, retry_for, refused=True)

    def _note(self, tries: Tries) -> bool:
        """Tells whether the signal is still open."""
        signal = delivery.signal_after(tries, self._run.record.deliver_until)
        signal = signal._replace(detail=shorten(SECRETS.mask(signal.detail), 600))
        if self._run.note_signal(signal):
            self._is_published = False
            if signal.target != "console":
                report = log.info if signal.state in (DELIVERED, NOT_NEEDED) else log.warning
                report(f"signal_{signal.state}", target=signal.target, detail=signal.detail)
            if signal.open or self._run.clock.now() - self._began > QUICK_SECONDS:
                self._publish()
        return signal.open

    def _publish(self) -> None:
        if not self._is_published:
            self._surroundings.publish(self._run.record)
            self._is_published = True
