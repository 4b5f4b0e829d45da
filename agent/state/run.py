"""The only writer of a run's state. Each change is one of these transitions, made by the holder of the run's lock."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from agent.errors import AgentError, explain
from agent.host.locks import Lock
from agent.host.machine import Machine
from agent.promise import bounds
from agent.promise.delivery import never_told, outbox
from agent.promise.phases import LAUNCH, PHASES
from agent.promise.record import FAILED, RUNNING, SUCCEEDED, Record, Signal, StepState
from agent.promise.verdict import Proof, is_due, verdict
from agent.state.reasons import reason_of
from agent.state.request import Listening, Request
from agent.state.store import Store, Unreadable

CLOUD_INIT = "cloud_init"  # The kind of the step that awaits the userdata.
UNITS = "units"  # The kind of the step that judges the units which the userdata has set to work.
CLOUD_INIT_HISTORY = "cloud-init"  # The private file that holds what cloud-init did in earlier boots.


def awaited_kind(store: Store, record: Record, request: Request) -> str:
    """The kind of the next step of a run that answers for the userdata. Empty for any other run."""
    if not request.after_cloud_init or record.state != RUNNING:
        return ""
    steps = store.known_steps(record)
    if not steps:
        return CLOUD_INIT
    return next((step.kind for step in steps if is_due(step)), "")


def awaits_cloud_init(store: Store, record: Record, request: Request) -> bool:
    return record.phase == LAUNCH and awaited_kind(store, record, request) == CLOUD_INIT


def is_config_unplanned(steps: Sequence[StepState]) -> bool:
    """Its steps join the journal only once cloud-init has ended, as that may yet write it."""
    return [step.kind for step in steps] == [CLOUD_INIT]


class Run:
    def __init__(self, machine: Machine, store: Store, lock: Lock, record: Record, request: Request) -> None:
        self.machine, self.clock, self.store, self.lock = machine, machine.clock, store, lock
        self.record, self.request, self.phase = record, request, PHASES[record.phase]
        self.steps: list[StepState] = []
        self.unstored: AgentError | None = None  # the first write that failed; the run can then not succeed
        self._journal_is_whole, self._opened_at = False, self.clock.now()
        self._writing = threading.RLock()

    def elapsed(self) -> float:
        return round(self.clock.now() - self.record.origin, 3)

    def begin(self) -> None:
        """Store it as a new run, in place of its phase's last one."""
        self.store.erase()
        with self._storing():
            self.store.reserve()
        self.amend()
        self._change()

    def hand_over(self) -> None:
        """Queue it for a runner that is yet to start, and let go of it."""
        self.step_aside()
        self.lock.release()

    def step_aside(self) -> None:
        """The same for a runner, which keeps the lock until it has gone: its threads may still write."""
        self._change(queued=True, handed_over=True, kill_at=self.clock.now() + bounds.QUEUE)

    def take_up(self) -> None:
        """Become its runner. After a reboot, the run's clock stands where the last boot left it."""
        record, boot, now = self.record, self.machine.boot_id(), self.clock.now()
        spent = 0.0
        if record.boot != boot:
            spent = max([record.seconds, *(step.ended for step in self.store.known_steps(record))])
            self.record = record._replace(boot=boot, boots=record.boots + 1, origin=now - spent, powers_off=False)
        # Until the config is read, whose own deadline may be longer than the default.
        allowed = max(0, self.request.deadline - spent) if self.request.deadline else bounds.DEFAULT_DEADLINE
        self._change(owner=self.machine.me(), queued=False, kill_at=now + allowed + bounds.GRACE)
        self.store.note_boot(self.record)

    def take_over(self) -> None:
        """Become the one who delivers, or say that we still do. Time powered off does not count against the hour."""
        now, boot = self.clock.now(), self.machine.boot_id()
        if self.record.delivery_boot != boot:
            self.record = self.record._replace(delivery_boot=boot, deliver_until=now + bounds.DELIVERY)
        self._change(owner=self.machine.me(), kill_at=now + bounds.DELIVERY_LEASE)
        self._leave_witness()

    def identify(self, instance_id: str) -> None:
        if instance_id != self.record.instance_id:
            self._change(instance_id=instance_id)

    def plan(self, steps: list[StepState], kill_at: float) -> None:
        """Start the journal, or go on with the stored one. Names are masked, so steps are matched by place."""
        with self._storing():
            stored = self.store.steps() if self.record.planned else []
            if is_config_unplanned(stored) and len(steps) > 1:
                steps = [*stored, *steps[1:]]
                self.store.start_journal(steps)
            elif self.record.planned:
                if [step.kind for step in stored] != [step.kind for step in steps]:
                    raise Unreadable(self.store.journal_path)
                steps = stored
                self.store.mend_journal()
            else:
                self.store.start_journal(steps)
            self._journal_is_whole = True
        self.steps = steps
        self._change(planned=True, kill_at=kill_at)

    def note_step(self, index: int, step: StepState, *, sync: bool) -> None:
        with self._writing:
            self.repair()
            self.steps[index] = step
            if self._journal_is_whole:
                self._journal_is_whole = False
                with self._storing():
                    self.store.append_step(index, step, sync=sync)
                    self._journal_is_whole = True

    def allow_until(self, kill_at: float) -> None:
        self._change(kill_at=kill_at)

    def head_for(self, target: str) -> None:
        if target != self.record.target:
            self._change(target=target)

    def note_power_off(self) -> None:
        self._change(powers_off=True)

    def suspend(self) -> None:
        self._change(seconds=self.elapsed())

    def decide(self, proof: Proof, *, silent: bool = False) -> None:
        """Store the verdict and its outbox in one write, unless there is one. `silent` tells only the markers."""
        with self._writing:
            self.repair()
            if self.record.state != RUNNING or self._adopt_verdict():
                return
            decided = self._decided(proof, silent)
            try:
                self.store.save_verdict(decided)
            except OSError as error:
                self._note_unstored(error)
                self.record = self._decided(proof, silent)  # now a failure, which is sent even from memory
                self._change()
            else:
                self.record = decided
                self._leave_witness()

    def note_signal(self, new: Signal) -> bool:
        """Tells whether anything changed."""
        record = self.record
        if any(old._replace(at=new.at) == new for old in record.signals):
            return False
        new = new._replace(at=self.elapsed() if record.boot == record.delivery_boot else record.seconds)
        self._change(signals=tuple(new if old.target == new.target else old for old in record.signals))
        return True

    def retell(self, flags: Listening, environment: dict[str, str]) -> None:
        """Try afresh those who were never told: the permission or the flags may now be there."""
        self.amend(flags=self.request.flags.under(flags), environment={**self.request.environment, **environment})
        signals = tuple(Signal(signal.target) if never_told(signal) else signal for signal in self.record.signals)
        self.record = self.record._replace(signals=signals, delivery_boot="")
        self.take_over()

    def warn(self, warning: str) -> bool:
        """Keep a warning for `status`. Tells whether it is new."""
        with self._writing:
            if warning in self.record.warnings:
                return False
            self._change(warnings=(*self.record.warnings, warning))
            return True

    def note_fingerprint(self, fingerprint: str) -> None:
        self._change(fingerprint=fingerprint)

    def amend(self, **changes: Any) -> None:
        """Change the request. Nothing in it can make a run succeed."""
        with self._writing, self._storing():
            self.request = self.request._replace(**changes)
            self.store.save_request(self.request)

    def watch(self, **changes: Any) -> None:
        with self._writing:
            if (watch := self.request.watch._replace(**changes)) != self.request.watch:
                self.amend(watch=watch)

    def save_private(self, name: str, value: object) -> None:
        with self._writing, self._storing():
            self.store.save_private(name, value)

    def repair(self) -> None:
        """Undo what a step has done to our files. While it lives, this process's memory is the truth."""
        with self._writing, self._storing():
            self.machine.repair()
            self.lock.keep()
            self.fence()
            if self.store.restore() and self._journal_is_whole:
                self.amend()
                self._change()
                self.store.start_journal(self.steps)
                self.store.reserve()

    def fence(self) -> Record | None:
        """What is stored. If a newer run has our place, as its lock was deleted, we must neither write nor send."""
        with contextlib.suppress(OSError):
            stored = self.store.peek()
            is_other = stored and stored.started_at != self.record.started_at
            if stored and is_other and stored.boot == self.machine.boot_id() and stored.origin > self._opened_at:
                self.machine.quit()
            return stored
        return None

    def _decided(self, proof: Proof, silent: bool) -> Record:
        if self.unstored and not proof.error:
            proof = proof._replace(error=reason_of(self.unstored))
        reason = verdict(self.record.phase, proof, self.request.refusal)
        state, now, listening = FAILED if reason else SUCCEEDED, self.clock.now(), self.request.listening
        undeclared = [name for name in ("wait_handle", "evidence") if not getattr(listening, name)]
        signals = outbox(self.record.phase, state, undeclared)
        return self.record._replace(
            state=state,
            reason=reason,
            seconds=self.elapsed(),
            signals=tuple(signal for signal in signals if signal.target == "codedeploy" or not silent),
            owner=self.machine.me(),
            queued=False,
            has_codedeploy=listening.codedeploy,
            delivery_boot=self.machine.boot_id(),
            deliver_until=now + bounds.DELIVERY,
            kill_at=now + bounds.DELIVERY_LEASE,
        )

    def _change(self, **changes: Any) -> None:
        with self._writing:
            if self._adopt_verdict():
                return
            self.record = self.record._replace(**changes)
            with self._storing():
                self.store.save(self.record)

    def _adopt_verdict(self) -> bool:
        """No write may replace a verdict, even if the lock has failed to keep two owners apart."""
        stored = self.fence()
        if stored and stored.number == self.record.number and self.record.state == RUNNING != stored.state:
            self.record = stored
            return True
        return False

    @contextlib.contextmanager
    def _storing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._note_unstored(error)

    def _note_unstored(self, error: OSError) -> None:
        if not self.phase.best_effort and not self.unstored:  # a full disk must not keep it from draining
            cause = explain(error, "state_unwritable")
            self.unstored = AgentError(cause.code, f"cannot store the run's state: {cause.message}", cause.hint)

    def _leave_witness(self) -> None:
        """Also for a silent failure, which stands in for a success whose record was damaged."""
        if self.record.state == SUCCEEDED or self.record.is_silent:
            self.store.save_witness(self.record.instance_id)
