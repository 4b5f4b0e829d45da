"""The runner. `carry_out` tells a launch from top to bottom; every other phase is a shorter form of it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from agent import __version__
from agent.engine.limits import Limits, Suspended
from agent.errors import AgentError, Relieved, explain
from agent.host import systemd
from agent.logs import log
from agent.promise import bounds
from agent.promise.group import Target
from agent.promise.record import RUNNING, Record
from agent.promise.verdict import Proof
from agent.run.background import Background
from agent.run.destination import Destination
from agent.run.follow_up import leave_watcher
from agent.run.parts import Parts
from agent.run.settle import settle
from agent.state.reasons import reason_of
from agent.state.run import Run, awaits_cloud_init

if TYPE_CHECKING:
    from agent.engine.engine import Engine


def carry_out(parts: Parts, run: Run, proof: Proof | None = None) -> Record:
    """The run is stored, and its guard is starting. With `proof` it was lost, and only its end is left to do."""
    parts.set_up(run.request, phase=run.record.phase)
    limits = Limits(run)
    discovery = parts.discovery(run.store)
    background = Background(run, discovery)
    engine = parts.engine(run, discovery.aws, limits, background.wait_until_guarded)
    systemd.notify("READY=1")

    if run.record.state == RUNNING and not proof:
        log.info(
            "run_resumed" if run.record.boots > 1 else "run_started", config=run.record.config, version=__version__
        )
        error, destination, bound_for = None, Target.UNKNOWN, Destination(run, discovery, limits)
        try:
            background.start()  # keeps the guard alive, saves who we are, and sends heartbeats
            _check_boots(run.record)
            if awaits_cloud_init(run.store, run.record, run.request):
                # In an engine of its own, as cloud-init may yet write the config, or what that looks up.
                parts.engine(run, discovery.aws, limits, background.wait_until_guarded).await_cloud_init()
            engine.read_config()
            background.configured = True
            engine.run_steps()
            destination = bound_for.learn(patient=not engine.has_failed)
            if destination is Target.POOL:
                engine.skip_on_service("it runs when the instance leaves the warm pool")
            elif _may_serve(run.record, destination) and engine.run_on_service():
                destination = bound_for.learn(patient=not engine.has_failed)
        except Suspended:
            return _suspend(run, background)
        except Relieved:
            log.info("run_relieved", why="the userdata has called `run` itself")
            run.step_aside()
            return run.record
        except Exception as cause:
            log.debug("run_error", exc_info=not isinstance(cause, AgentError))
            error = explain(cause, "internal_error")
        finally:
            background.configured = True
            engine.close()
        # Even a failure waits for a late IMDS, or the instance could be powered off with no one told.
        unidentified = background.identify(limits.deadline)
        if limits.must_suspend():
            return _suspend(run, background)
        proof = _proof(run, engine, limits, error or engine.error or unidentified, destination)

    delivery = settle(parts, run, discovery, proof, limits.patience)
    is_watched = leave_watcher(run, discovery, limits.patience.at_most(bounds.LOAD))
    guard = run.machine.guard(run.record.phase)
    if is_watched and not run.record.owes:
        guard.dismiss()
    elif not guard.wait_until_there():  # there is no one to leave the rest to
        delivery.finish(limits.patience)
        leave_watcher(run, discovery, limits.patience.at_most(bounds.DELIVERY))
    background.stop()
    engine.wrap_up()
    return run.record


def _check_boots(record: Record) -> None:
    if record.boots > bounds.MOST_BOOTS:
        message = f"the run did not finish in {bounds.MOST_BOOTS} boots"
        raise AgentError("too_many_boots", message, "look for what reboots the machine")


def _may_serve(record: Record, destination: Target) -> bool:
    """`on_service` may announce the instance to others, so it does not run on one that is sure to fail."""
    if record.powers_off:
        return destination is Target.NONE
    return destination not in (Target.UNKNOWN, Target.TERMINATED)


def _suspend(run: Run, background: Background) -> Record:
    log.info("run_suspended", why="the system is shutting down; the next boot goes on with it")
    run.suspend()
    background.renew_hooks()
    return run.record


def _proof(run: Run, engine: Engine, limits: Limits, error: AgentError | None, destination: Target) -> Proof:
    stopped, out_of_time = limits.interrupted, limits.deadline.stopped()
    return Proof(
        steps=run.steps if engine.is_planned or error else None,
        error=reason_of(error) if error else None,
        stopped=reason_of(stopped) if stopped else None,
        out_of_time=reason_of(out_of_time) if out_of_time else None,
        destination=destination,
        powers_off=run.record.powers_off,
    )
