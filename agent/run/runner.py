"""The runner. It reads from top to bottom as a launch goes; every other phase is a shorter form of that."""

from __future__ import annotations

from typing import TYPE_CHECKING

from agent.engine.limits import Limits, Suspended
from agent.errors import AgentError, Replaced, explain
from agent.host import systemd
from agent.logs import log
from agent.promise import bounds
from agent.promise.group import Target
from agent.promise.phases import LAUNCH, ON_SERVICE, ON_TERMINATE
from agent.promise.record import RUNNING, Reason, Record
from agent.promise.verdict import Proof
from agent.run.background import Background
from agent.run.client_loader import ClientLoader
from agent.run.destination import Destination
from agent.run.health_warning import warn_if_group_is_unseen
from agent.run.parts import Parts
from agent.run.pool_files import drop_store_copy, keep_store_files
from agent.run.settle import settle
from agent.run.signal_preparation import SignalPreparation
from agent.run.spot import SpotNotice
from agent.run.supervisor import supervise
from agent.run.watcher_start import leave_watcher
from agent.state.reasons import reason_of
from agent.state.run import Run, awaits_cloud_init

if TYPE_CHECKING:  # The engine is slow to load, so Parts imports it once the signal handlers are in place.
    from agent.engine.engine import Engine


def carry_out(parts: Parts, run: Run, proof: Proof | None = None) -> Record:
    """Take a stored run, whose guard is starting, to its end. With `proof` it was lost, and no step is run."""
    parts.set_up(run.request, phase=run.record.phase)
    runner = Runner(parts, run)
    systemd.notify("READY=1")

    if run.record.state == RUNNING and proof is None:
        proof = runner.work()
        if proof is None:  # The next boot goes on with the run, or another `run` takes its place.
            return run.record

    runner.finish(proof)
    return run.record


class Runner:
    def __init__(self, parts: Parts, run: Run) -> None:
        self._parts = parts
        self._run = run
        self._limits = Limits(run)
        self._discovery = parts.discovery(run.store)
        self._background = Background(run)
        self._signal_preparation = SignalPreparation(run, self._discovery, self._background)
        self._client_loader = ClientLoader(run, self._discovery, self._background)
        self._engine = self._new_engine()
        self._target = Target.UNKNOWN  # Where the group is taking the instance.

    def work(self) -> Proof | None:
        """Do the steps, and return what they prove. It is None if the verdict is not this process's to reach."""
        record = self._run.record
        event = "run_resumed" if record.boots > 1 else "run_started"
        log.info(event, config=record.config, version=record.agent_version)

        error = None
        try:
            self._run_steps()
        except Suspended:
            self._suspend()
            return None
        except Replaced:
            log.info("run_relieved", why="the userdata has called `run` itself")
            self._run.step_aside()
            return None
        except Exception as cause:
            log.debug("run_error", exc_info=not isinstance(cause, AgentError))
            error = explain(cause, "internal_error")
        finally:
            self._background.note_configured()
            self._engine.close()

        # Even a failure waits for a late IMDS, or the instance could be powered off with no one told.
        imds_error = self._signal_preparation.identify(self._limits.deadline)
        if self._limits.must_suspend():
            self._suspend()
            return None

        # An error that ended the work outranks one that the work outlasted, and both outrank that of IMDS.
        main_error = error or self._engine.error or imds_error
        return self._proof(main_error)

    def finish(self, proof: Proof | None) -> None:
        """Store the verdict and send it. What cannot be done soon is left to the guard."""
        run = self._run
        patience = self._limits.patience
        delivery = settle(self._parts, run, self._discovery, proof, patience)
        is_watcher_settled = leave_watcher(run, self._discovery, patience.at_most(bounds.LOAD))
        if warn_if_group_is_unseen(run, self._discovery):
            self._parts.publish(run.record)

        guard = run.machine.guard(run.record.phase)
        if is_watcher_settled and not run.record.owes:
            guard.dismiss()
        else:
            has_guard = guard.wait_until_running()
            if not has_guard:  # There is no one to leave the rest to.
                delivery.finish(patience)
                leave_watcher(run, self._discovery, patience.at_most(bounds.DELIVERY))

        self._background.stop()
        self._engine.wrap_up()

    def _run_steps(self) -> None:
        run = self._run
        engine = self._engine
        destination = Destination(run, self._discovery, self._limits)
        self._start_threads()
        _check_boots(run.record)

        if awaits_cloud_init(run.store, run.record, run.request):
            # This has an engine of its own, as cloud-init may yet write the config, or what that looks up.
            self._new_engine().await_cloud_init()

        if run.record.phase == ON_TERMINATE:
            SpotNotice(run, self._discovery, self._limits).heed()

        engine.read_config()
        self._background.note_configured()
        engine.run_steps()

        self._target = destination.learn(patient=not engine.has_failed)
        if run.record.phase == LAUNCH and not engine.has_failed:
            keep_store_files(run, self._discovery, self._limits.deadline)
        if run.record.phase == ON_SERVICE and self._target is Target.SERVICE and not engine.has_failed:
            drop_store_copy(run, self._discovery, self._limits.deadline)

        if self._target is Target.POOL:
            engine.skip_on_service("it runs when the instance leaves the warm pool")
        elif _may_serve(run.record, self._target):
            had_steps = engine.run_on_service()
            if had_steps:  # The group may have moved the instance while they ran.
                self._target = destination.learn(patient=not engine.has_failed)

    def _start_threads(self) -> None:
        """These work beside the steps, so that the verdict can be sent whatever the steps do to the host."""
        background = self._background
        guard = self._run.machine.guard(self._run.record.phase)
        background.start(lambda: supervise(self._run, guard, background.lifetime))
        background.start(self._signal_preparation.prepare)
        background.start(self._client_loader.load)

    def _new_engine(self) -> Engine:
        return self._parts.engine(self._run, self._discovery.aws, self._limits, self._client_loader.wait_until_guarded)

    def _suspend(self) -> None:
        log.info("run_suspended", why="the system is shutting down; the next boot goes on with it")
        self._run.suspend()
        self._signal_preparation.renew_hooks()

    def _proof(self, error: AgentError | None) -> Proof:
        knows_steps = self._engine.is_planned or error is not None
        return Proof(
            steps=self._run.steps if knows_steps else None,
            error=_reason_if_any(error),
            stopped=_reason_if_any(self._limits.interrupted),
            out_of_time=_reason_if_any(self._limits.before_always.stopped()),
            destination=self._target,
            powers_off=self._run.record.powers_off,
        )


def _check_boots(record: Record) -> None:
    if record.boots > bounds.MOST_BOOTS:
        message = f"the run did not finish in {bounds.MOST_BOOTS} boots"
        raise AgentError("too_many_boots", message, "look for what reboots the machine")


def _may_serve(record: Record, target: Target) -> bool:
    """`on_service` may announce the instance to others, so it does not run on one that is sure to fail."""
    if record.powers_off:
        return target is Target.NONE
    return target not in (Target.UNKNOWN, Target.TERMINATED)


def _reason_if_any(error: AgentError | None) -> Reason | None:
    return reason_of(error) if error else None
