"""Carries out the delivery policy, one try at a time. It starts no thread, as a step may have used them all up."""

from __future__ import annotations

import contextlib

from agent.deadline import Deadline
from agent.errors import Denied, Stopped, Transient, explain, is_resource_shortage
from agent.logs import log
from agent.promise import bounds, delivery
from agent.promise.delivery import Answer, Tries
from agent.promise.phases import PHASES
from agent.promise.record import DELIVERED, NOT_NEEDED, PENDING, Signal
from agent.redaction import SECRETS
from agent.signals.discovery import Discovery
from agent.signals.listener import Listener, Surroundings
from agent.state.request import Request
from agent.state.run import Run
from agent.terminal import shorten

_QUICK_SECONDS = 0.5  # A delivery that takes less is published only once, at its end.
_LEAST_HIBERNATION_SECONDS = 1  # A smaller gap between the two clocks is only noise.
_LONGEST_DETAIL = 600
_LOCAL_TARGETS = ("codedeploy", "console")  # These need no client, so they do not wait for one to load.


def load_clients(discovery: Discovery, phase: str, request: Request) -> None:
    """Load now all that this run's signals will need: a step may fill the memory, or delete our site-packages."""
    has_evidence = bool(request.listening.evidence)
    remote_targets = set(PHASES[phase].on_failure) - set(_LOCAL_TARGETS)
    if not has_evidence:
        remote_targets.discard("evidence")
    if not remote_targets:
        return

    # If this fails, the signal itself will say what is wrong.
    with contextlib.suppress(Exception):
        discovery.aws.load_signal_clients(s3=has_evidence)


class Delivery:
    def __init__(self, run: Run, discovery: Discovery, surroundings: Surroundings) -> None:
        self._run = run
        self._discovery = discovery
        self._surroundings = surroundings
        self._open_signals = delivery.untried(run.record)
        self._listeners: dict[str, Listener] = {}
        self._began_at = run.clock.now()
        self._known_hibernation = self._seconds_hibernated()
        self._are_clients_loaded = False
        self._is_published = False

    def tell_those_waiting(self, patience: Deadline) -> None:
        """Keep trying for as long as a listener may be waiting for the verdict."""
        while delivery.is_anyone_waiting(self._open_signals):
            may_go_on = self._try_next(patience)
            if not may_go_on:
                break
        self._publish()

    def finish(self, patience: Deadline) -> bool:
        """Stay for all the remaining tries. Return False if the run's state was deleted on purpose meanwhile."""
        while self._open_signals:
            may_go_on = self._try_next(patience)
            if not may_go_on:
                break
            self._publish()
        return not self._run.store.is_erased()

    def _try_next(self, patience: Deadline) -> bool:
        """Wait until the next try is due, and make it. Return False if the delivery must end here."""
        run = self._run
        tries, due_at = delivery.next_try(self._open_signals, run.clock.now())
        patience.sleep(due_at - run.clock.now())
        if patience.stopped():
            return False
        # Deleting the run's state ends the retries, but it does not prevent a listener's first try.
        is_retry = tries.made > 0
        if is_retry and run.store.is_erased():
            return False

        # What was learnt before a hibernation is out of date, so the next try is chosen afresh.
        hibernation = self._seconds_hibernated()
        if hibernation > self._known_hibernation + _LEAST_HIBERNATION_SECONDS:
            self._known_hibernation = hibernation
            self._open_signals = delivery.after_hibernation(self._open_signals)
            return True

        self._keep_ownership()
        self._load_clients_for(tries.target)
        self._try(tries)
        return True

    def _seconds_hibernated(self) -> float:
        """The uptime counts the time in hibernation, and the monotonic clock does not."""
        return self._run.machine.uptime() - self._run.clock.now()

    def _keep_ownership(self) -> None:
        run = self._run
        run.fence()
        lease_left = run.record.kill_at - run.clock.now()
        if lease_left < bounds.DELIVERY_LEASE / 2:
            run.take_over()

    def _load_clients_for(self, target: str) -> None:
        if self._are_clients_loaded or target in _LOCAL_TARGETS:
            return
        load_clients(self._discovery, self._run.record.phase, self._run.request)
        self._are_clients_loaded = True

    def _try(self, tries: Tries) -> None:
        run = self._run
        index = self._open_signals.index(tries)

        began_at = run.clock.now()
        answer = self._send(tries)
        tries = delivery.after_try(tries, answer, began_at, run.clock.now(), run.machine.jitter())

        signal = delivery.signal_after(tries, run.record.deliver_until)
        self._record(signal)
        if signal.open:
            self._open_signals[index] = tries
        else:
            del self._open_signals[index]

    def _send(self, tries: Tries) -> Answer:
        """Whatever goes wrong in a listener becomes its answer, so that the other listeners are still told."""
        try:
            listener = self._listener(tries.target)
            if not listener:
                return Answer(PENDING, "a later release of the agent named this listener", refused=True)
            return listener.send(self._run.machine.deadline(delivery.time_allowed(tries)))
        except (Transient, Stopped) as error:
            return Answer(PENDING, error.message, bounds.DELIVERY)
        except Denied as error:
            # A new policy takes a while to apply, and a person may yet mend a wrong one.
            return Answer(PENDING, error.message, bounds.DELIVERY, refused=True)
        except Exception as error:
            log.debug("signal_error", target=tries.target, exc_info=True)
            is_temporary = is_resource_shortage(error) or isinstance(error, ImportError)
            retry_for = bounds.DELIVERY if is_temporary else bounds.TOO_EARLY
            return Answer(PENDING, explain(error, "signal_failed").message, retry_for, refused=True)

    def _listener(self, target: str) -> Listener | None:
        if target not in self._listeners:
            listener_class = self._surroundings.listener(target)
            if not listener_class:
                return None
            self._listeners[target] = listener_class(self._run, self._discovery, self._surroundings)
        return self._listeners[target]

    def _record(self, signal: Signal) -> None:
        signal = signal._replace(detail=shorten(SECRETS.mask(signal.detail), _LONGEST_DETAIL))
        has_changed = self._run.note_signal(signal)
        if not has_changed:
            return

        self._is_published = False
        _log_signal(signal)
        is_slow = self._run.clock.now() - self._began_at > _QUICK_SECONDS
        if signal.open or is_slow:
            self._publish()

    def _publish(self) -> None:
        if not self._is_published:
            self._surroundings.publish(self._run.record)
            self._is_published = True


def _log_signal(signal: Signal) -> None:
    if signal.target == "console":
        return

    event = f"signal_{signal.state}"
    if signal.state in (DELIVERED, NOT_NEEDED):
        log.info(event, target=signal.target, detail=signal.detail)
    else:
        log.warning(event, target=signal.target, detail=signal.detail)
