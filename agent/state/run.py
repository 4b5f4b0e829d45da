"""The only writer of a run's state. Each change is one of these transitions, made by the holder of the run's lock."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agent.errors import AgentError, explain
from agent.host.build import this_build
from agent.host.locks import Lock
from agent.host.machine import Machine
from agent.promise import bounds
from agent.promise.delivery import never_told, outbox
from agent.promise.phases import LAUNCH, PHASES
from agent.promise.record import FAILED, RUNNING, SUCCEEDED, Reason, Record, Signal, StepState
from agent.promise.verdict import Proof, is_due, verdict
from agent.redaction import SECRETS
from agent.state.reasons import reason_of
from agent.state.request import Listening, Request
from agent.state.store import Store, Unreadable

CLOUD_INIT = "cloud_init"  # This kind of step awaits the userdata.
UNITS = "units"  # This kind of step judges the units that the userdata has set to work.
CLOUD_INIT_HISTORY = "cloud-init"  # This private file holds what cloud-init did in earlier boots.


def awaited_kind(store: Store, record: Record, request: Request) -> str:
    """Return the kind of the next step of a run that answers for the userdata, or "" for any other run."""
    if not request.after_cloud_init or record.state != RUNNING:
        return ""

    steps = store.known_steps(record)
    if not steps:
        return CLOUD_INIT
    for step in steps:
        if is_due(step):
            return step.kind
    return ""


def awaits_cloud_init(store: Store, record: Record, request: Request) -> bool:
    return record.phase == LAUNCH and awaited_kind(store, record, request) == CLOUD_INIT


def is_config_unplanned(steps: Sequence[StepState]) -> bool:
    """The config's steps join the journal only once cloud-init has ended, as cloud-init may yet write the config."""
    return _kinds(steps) == [CLOUD_INIT]


class Run:
    """A run that this process owns. A write that fails raises nothing: it sets `unstored`, which rules out success."""

    def __init__(self, machine: Machine, store: Store, lock: Lock, record: Record, request: Request) -> None:
        self.machine = machine
        self.clock = machine.clock
        self.store = store
        self.lock = lock
        self.record = record
        self.request = request
        self.phase = PHASES[record.phase]
        self.steps: list[StepState] = []
        self.unstored: AgentError | None = None  # This is the error of the first write that failed.
        self._journal_is_whole = False
        self._opened_at = self.clock.now()
        self._writing = threading.RLock()

    def elapsed(self) -> float:
        return round(self.clock.now() - self.record.origin, 3)

    # These transitions change who owns the run.

    def begin(self) -> None:
        """Store it as a new run, in place of its phase's last one."""
        self.store.erase()
        with self._storing():
            self.store.reserve()
        self._save_request()
        with self._writing:
            self._save(self.record)

    def hand_over(self) -> None:
        """Queue the run for a runner that is yet to start, and release its lock."""
        self.step_aside()
        self.lock.release()

    def step_aside(self) -> None:
        """Queue the run but keep its lock. A runner holds that until it exits, as its threads may still write."""
        kill_at = self.clock.now() + bounds.QUEUE
        with self._writing:
            self._save(self.record._replace(queued=True, handed_over=True, kill_at=kill_at))

    def take_up(self) -> None:
        """Become the run's runner. After a reboot, the run's clock stands where the last boot left it."""
        record = self.record
        boot = self.machine.boot_id()
        now = self.clock.now()

        spent = 0.0
        if record.boot != boot:
            step_ends = [step.ended for step in self.store.known_steps(record)]
            spent = max([record.seconds, *step_ends])
            self.record = record._replace(boot=boot, boots=record.boots + 1, origin=now - spent, powers_off=False)

        # This holds only until the config is read, whose own deadline may be longer than the default.
        allowed: float = bounds.DEFAULT_DEADLINE
        if self.request.deadline:
            allowed = max(0, self.request.deadline - spent)
        kill_at = now + allowed + bounds.GRACE

        with self._writing:
            me = self.machine.me()
            self._save(self.record._replace(owner=me, queued=False, kill_at=kill_at, agent_version=this_build()))
        self.store.note_boot(self.record)

    def take_over(self) -> None:
        """Become the process that delivers the verdict, or renew this process's lease on that."""
        now = self.clock.now()
        boot = self.machine.boot_id()

        with self._writing:
            # Time powered off does not count against the time for delivery, so each boot gets the whole of it.
            if self.record.delivery_boot != boot:
                self.record = self.record._replace(delivery_boot=boot, deliver_until=now + bounds.DELIVERY)
            self._save(self.record._replace(owner=self.machine.me(), kill_at=now + bounds.DELIVERY_LEASE))
        self._leave_witness()

    # These record the progress of the steps.

    def identify(self, instance_id: str) -> None:
        if instance_id == self.record.instance_id:
            return
        with self._writing:
            self._save(self.record._replace(instance_id=instance_id))

    def plan(self, steps: list[StepState], kill_at: float) -> None:
        """Start the journal, or go on with the stored one. Names are masked, so steps are matched by place."""
        with self._storing():
            stored = self.store.steps() if self.record.planned else []
            if is_config_unplanned(stored) and len(steps) > 1:
                steps = [*stored, *steps[1:]]
                self.store.start_journal(steps)
            elif self.record.planned:
                if _kinds(stored) != _kinds(steps):
                    raise Unreadable(self.store.journal_path)
                steps = stored
                self.store.mend_journal()
            else:
                self.store.start_journal(steps)
            self._journal_is_whole = True

        self.steps = steps
        with self._writing:
            self._save(self.record._replace(planned=True, kill_at=kill_at))

    def note_step(self, index: int, step: StepState, *, sync: bool) -> None:
        with self._writing:
            self.repair()
            self.steps[index] = step
            if not self._journal_is_whole:
                return

            # An append that fails may leave half a line, and no line may follow that.
            self._journal_is_whole = False
            with self._storing():
                self.store.append_step(index, step, sync=sync)
                self._journal_is_whole = True

    def allow_until(self, kill_at: float) -> None:
        with self._writing:
            self._save(self.record._replace(kill_at=kill_at))

    def note_deadline(self, seconds: float) -> None:
        """This is stored with the next write, as it is read only after the verdict."""
        with self._writing:
            if self.record.state == RUNNING:
                self.record = self.record._replace(deadline=seconds)

    def head_for(self, target: str) -> None:
        """Record the Auto Scaling target state that the run answers."""
        if target == self.record.target:
            return
        with self._writing:
            self._save(self.record._replace(target=target))

    def note_power_off(self) -> None:
        with self._writing:
            self._save(self.record._replace(powers_off=True))

    def note_left_balancer(self) -> None:
        with self._writing:
            termination = dict(self.record.termination or {})
            termination["left_balancer"] = True
            self._save(self.record._replace(termination=termination))

    def note_fingerprint(self, fingerprint: str) -> None:
        with self._writing:
            self._save(self.record._replace(fingerprint=fingerprint))

    def suspend(self) -> None:
        """Record the time spent so far, for the next boot to go on from."""
        seconds = self.elapsed()
        with self._writing:
            self._save(self.record._replace(seconds=seconds))

    def keep_warning(self, text: str) -> bool:
        """Keep a warning for `status`, with its secrets masked, and tell whether it is new."""
        warning = SECRETS.mask(text)
        with self._writing:
            if warning in self.record.warnings:
                return False
            self._save(self.record._replace(warnings=(*self.record.warnings, warning)))
            return True

    # These record the verdict and its delivery.

    def decide(self, proof: Proof, *, silent: bool = False) -> None:
        """Store the verdict and its outbox in one write, unless there is one. `silent` tells only the markers."""
        with self._writing:
            self.repair()
            if self.record.state != RUNNING:
                return
            was_adopted = self._adopt_stored_verdict()
            if was_adopted:
                return

            decided = self._with_verdict(proof, silent)
            try:
                self.store.save_verdict(decided)
            except OSError as error:
                # With `unstored` set, the verdict becomes a failure, which is sent even if it is only in memory.
                self._note_unstored(error)
                self.record = self._with_verdict(proof, silent)
                self._save(self.record)
                return

            self.record = decided
            self._leave_witness()

    def note_balancers(self, balancers: Sequence[str]) -> None:
        with self._writing:
            self._save(self.record._replace(balancers=balancers))

    def note_signal(self, signal: Signal) -> bool:
        """Record a signal's new state, and tell whether anything but its time has changed."""
        record = self.record
        for old in record.signals:
            is_same_but_for_time = old._replace(at=signal.at) == signal
            if is_same_but_for_time:
                return False

        # The run's clock means nothing in a later boot than the one that ran its steps.
        is_same_boot = record.boot == record.delivery_boot
        signal = signal._replace(at=self.elapsed() if is_same_boot else record.seconds)

        signals = tuple(signal if old.target == signal.target else old for old in record.signals)
        with self._writing:
            self._save(self.record._replace(signals=signals))
        return True

    def reopen_signals(self, flags: Listening, environment: dict[str, str]) -> None:
        """Reopen the signals that never arrived, as the permission or the flags that they lacked may now be there."""
        self.amend(
            flags=self.request.flags.under(flags),
            environment={**self.request.environment, **environment},
        )
        signals = tuple(Signal(signal.target) if never_told(signal) else signal for signal in self.record.signals)
        self.record = self.record._replace(signals=signals, delivery_boot="")
        self.take_over()

    # These change the request and the private files. Nothing in those can make a run succeed.

    def amend(
        self,
        *,
        flags: Listening | None = None,
        declared: Listening | None = None,
        environment: Mapping[str, str] | None = None,
        overridden: Mapping[str, str] | None = None,
        refusal: Reason | None = None,
    ) -> None:
        """Change the given fields of the request, if any, and store it."""
        with self._writing:
            request = self.request
            if flags is not None:
                request = request._replace(flags=flags)
            if declared is not None:
                request = request._replace(declared=declared)
            if environment is not None:
                request = request._replace(environment=environment)
            if overridden is not None:
                request = request._replace(overridden=overridden)
            if refusal is not None:
                request = request._replace(refusal=refusal)

            self.request = request
            self._save_request()

    def watch(
        self,
        *,
        on_boot: bool | None = None,
        on_service: bool | None = None,
        on_terminate: bool | None = None,
        group: bool | None = None,
        spot: bool | None = None,
        health: dict[str, Any] | None = None,
    ) -> None:
        """Change the given fields of what the watcher is asked to do. Nothing is written if they are as before."""
        with self._writing:
            watch = self.request.watch
            if on_boot is not None:
                watch = watch._replace(on_boot=on_boot)
            if on_service is not None:
                watch = watch._replace(on_service=on_service)
            if on_terminate is not None:
                watch = watch._replace(on_terminate=on_terminate)
            if group is not None:
                watch = watch._replace(group=group)
            if spot is not None:
                watch = watch._replace(spot=spot)
            if health is not None:
                watch = watch._replace(health=health)

            if watch != self.request.watch:
                self.request = self.request._replace(watch=watch)
                self._save_request()

    def save_private(self, name: str, value: object) -> None:
        with self._writing, self._storing():
            self.store.save_private(name, value)

    # These defend the state against steps, and against a second owner.

    def repair(self) -> None:
        """Undo what a step has done to the run's files. While this process lives, its memory is the truth."""
        with self._writing, self._storing():
            self.machine.repair()
            self.lock.keep()
            self.fence()

            must_rewrite = self.store.restore()
            if must_rewrite and self._journal_is_whole:
                self._save_request()
                self._save(self.record)
                self.store.start_journal(self.steps)
                self.store.reserve()

    def fence(self) -> Record | None:
        """Return the stored record; but exit if it is a newer run's, as this process may then neither write nor send.

        A newer run can take this one's place if a step has deleted the lock.
        """
        with contextlib.suppress(OSError):
            stored = self.store.peek()
            if stored and self._is_newer_run(stored):
                self.machine.quit()
            return stored
        return None

    def _is_newer_run(self, stored: Record) -> bool:
        if stored.started_at == self.record.started_at:
            return False

        # An origin is a reading of the monotonic clock, so it can be compared only within one boot.
        is_this_boot = stored.boot == self.machine.boot_id()
        began_after_this_run_opened = stored.origin > self._opened_at
        return is_this_boot and began_after_this_run_opened

    def _adopt_stored_verdict(self) -> bool:
        """Take on a verdict that another process has stored for this run, and tell whether there was one."""
        stored = self.fence()
        if not stored or stored.number != self.record.number:
            return False

        is_decided_elsewhere = self.record.state == RUNNING and stored.state != RUNNING
        if is_decided_elsewhere:
            self.record = stored
        return is_decided_elsewhere

    def _with_verdict(self, proof: Proof, silent: bool) -> Record:
        if self.unstored and not proof.error:
            proof = proof._replace(error=reason_of(self.unstored))
        reason = verdict(self.record.phase, proof, self.request.refusal)
        state = FAILED if reason else SUCCEEDED

        now = self.clock.now()
        return self.record._replace(
            state=state,
            reason=reason,
            seconds=self.elapsed(),
            signals=self._outbox(state, silent),
            owner=self.machine.me(),
            queued=False,
            has_codedeploy=self.request.listening.codedeploy,
            delivery_boot=self.machine.boot_id(),
            deliver_until=now + bounds.DELIVERY,
            kill_at=now + bounds.DELIVERY_LEASE,
        )

    def _outbox(self, state: str, silent: bool) -> tuple[Signal, ...]:
        listening = self.request.listening
        undeclared = []
        if not listening.wait_handle:
            undeclared.append("wait_handle")
        if not listening.evidence:
            undeclared.append("evidence")

        signals = outbox(self.record.phase, state, undeclared, report_only=self.record.report_only)
        if silent:
            return tuple(signal for signal in signals if signal.target == "codedeploy")
        return tuple(signals)

    def _leave_witness(self) -> None:
        """Leave `succeeded-on-ID`. A silent failure does too, as it stands in for a success with a damaged record."""
        if self.record.state == SUCCEEDED or self.record.is_silent:
            self.store.save_witness(self.record.instance_id)

    def _save(self, record: Record) -> None:
        """Make this the run's record. The caller holds `_writing`, so that no other thread's change is lost."""
        # No write may replace a verdict, even if the lock has failed to keep two owners apart.
        was_adopted = self._adopt_stored_verdict()
        if was_adopted:
            return

        self.record = record
        with self._storing():
            self.store.save(record)

    def _save_request(self) -> None:
        with self._writing, self._storing():
            self.store.save_request(self.request)

    @contextlib.contextmanager
    def _storing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._note_unstored(error)

    def _note_unstored(self, error: OSError) -> None:
        # A best-effort phase goes on regardless, as a full disk must not keep the instance from draining.
        if self.phase.best_effort or self.unstored:
            return
        cause = explain(error, "state_unwritable")
        self.unstored = AgentError(cause.code, f"cannot store the run's state: {cause.message}", cause.hint)


def _kinds(steps: Sequence[StepState]) -> list[str]:
    return [step.kind for step in steps]
