"""The runner of the `register` phase. It asks each load balancer until that calls the instance healthy.

It changes nothing on the host, so it needs no engine and no signal handlers. Whatever ends its process, the next
runner goes on from the journal, which has one step for each balancer.
"""

from __future__ import annotations

import contextlib

from agent.aws.http import never_connected
from agent.backoff import attempts
from agent.errors import AgentError, Denied, Missing, explain
from agent.host import systemd
from agent.logs import log
from agent.promise import bounds, register
from agent.promise.group import Target, target_of
from agent.promise.group_description import Balancer, Health, TargetHealth
from agent.promise.phases import REGISTER
from agent.promise.record import FAILED, RUNNING, SKIPPED, SUCCEEDED, Reason, Record, StepState
from agent.promise.register import Decision
from agent.promise.verdict import Proof, is_due
from agent.run.parts import Parts
from agent.run.register_start import allow_whole_wait
from agent.run.settle import settle
from agent.signals.discovery import Discovery
from agent.signals.handover import why_denied
from agent.signals.listener import IMDS_GLANCE_SECONDS
from agent.state.reasons import reason_of
from agent.state.run import Run
from agent.state.store import Unreadable
from agent.state.warning import warn

FIRST_PAUSE_SECONDS = 1
LONGEST_PAUSE_SECONDS = 15
_HEALTHY_AT_FIRST = "healthy-at-first"  # This private file outlasts a kill or a reboot.
_UNHEALTHY_HINT = (
    "compare the balancer's health check with what the application answers, and check the security groups; "
    "if standby nodes fail the check by design, set signals.load_balancer to false"
)
_UNREGISTERED_HINT = "check that no other launch hook holds the instance, or raise the deadline"
_UNKNOWN_HINT = "a private subnet needs a way to Elastic Load Balancing; or set signals.load_balancer to false"


def carry_out(parts: Parts, run: Run, proof: Proof | None = None) -> Record:
    """Take a stored run, whose guard is starting, to its end. With `proof` it was lost, and no one is asked."""
    parts.set_up(run.request, phase=REGISTER)
    systemd.notify("READY=1")
    discovery = parts.discovery(run.store)
    if run.record.state == RUNNING and proof is None:
        proof = BalancerWait(parts, run, discovery).work()

    delivery = settle(parts, run, discovery, proof, run.machine.deadline())
    guard = run.machine.guard(REGISTER)
    if not run.record.owes:
        guard.dismiss()
    elif not guard.wait_until_running():  # There is no one to leave the rest to.
        delivery.finish(run.machine.deadline())
    return run.record


class BalancerWait:
    """Polls each load balancer until it calls the instance healthy, or the launch's deadline passes.

    Each balancer is stored as one step. The step's `attempts` is 0 until the balancer first answers, and then 1.
    Its `reason` is set once the balancer has called the instance unhealthy or unused.
    """

    def __init__(self, parts: Parts, run: Run, discovery: Discovery) -> None:
        self._parts = parts
        self._run = run
        self._machine = run.machine
        self._discovery = discovery
        self._balancers = [Balancer(balancer_id) for balancer_id in run.request.balancers]
        # In the first answer of these balancers, most other targets were healthy.
        self._healthy_at_first: list[str] = []
        self._unconnected_since: dict[Balancer, float] = {}  # No try since then has got a connection.

    def work(self) -> Proof:
        if self._run.request.refusal:
            return Proof()
        try:
            return self._wait()
        except (OSError, MemoryError):
            raise  # This may pass, so it is left to the next runner.
        except Exception as error:  # Every runner would meet this again, as with a damaged journal.
            log.debug("run_error", exc_info=not isinstance(error, AgentError))
            return Proof(error=reason_of(explain(error, "internal_error")))

    def _wait(self) -> Proof:
        run = self._run
        allow_whole_wait(run)
        steps = [StepState(str(balancer), REGISTER, RUNNING, started=0) for balancer in self._balancers]
        run.plan(steps, run.record.kill_at)
        with contextlib.suppress(Unreadable):
            self._healthy_at_first = run.store.private(_HEALTHY_AT_FIRST) or []
        log.info("awaiting_balancers", names=", ".join(step.name for step in steps))

        seconds_left = (run.request.deadline or 0) - run.elapsed()
        deadline = self._machine.deadline(seconds_left)
        for _ in attempts(
            deadline, first=FIRST_PAUSE_SECONDS, longest=LONGEST_PAUSE_SECONDS, jitter=self._machine.jitter
        ):
            proof = self._do_round()
            if proof:
                return proof

        # The last answer is as old as the last pause, so the balancers are asked once more.
        return self._do_round() or self._give_up()

    def _do_round(self) -> Proof | None:
        """Return None while the wait must go on."""
        run = self._run
        self._machine.guard(REGISTER).ensure()
        for index, balancer in enumerate(self._balancers):
            if is_due(run.steps[index]):
                self._note(index, self._ask(balancer, run.steps[index]))

        self._discovery.target(self._machine.deadline(IMDS_GLANCE_SECONDS))
        target = target_of(self._discovery.last_target())
        why_stop = register.why_stop_waiting(run.record, self._parts.records(), target)
        if why_stop:
            return self._stop(why_stop, target)

        if any(is_due(step) for step in run.steps):
            return None
        return Proof(steps=run.steps)

    def _ask(self, balancer: Balancer, step: StepState) -> StepState:
        # If Auto Scaling answers and the balancers' API still does not, the subnet has no route to that API.
        # Auto Scaling is asked first, or an outage that ended between the two calls would look the same.
        may_lack_route = self._is_long_unconnected(balancer) and self._is_network_up()
        unconnected_since = self._unconnected_since.pop(balancer, self._run.elapsed())

        deadline = self._machine.deadline(bounds.SLOW_CALL)
        has_answered = step.attempts > 0
        try:
            self._discovery.aws.await_role(deadline)
            targets = self._discovery.balancers.targets(balancer, deadline)
            is_unused = register.may_be_unused(targets) and not self._discovery.balancers.is_in_use(balancer, deadline)
        except Missing:
            return self._skip(step, "it does not exist")
        except Denied as error:
            # A role that could ask before has met a passing fault, which must not undo the answer that it had.
            if has_answered:
                return step
            return self._skip(step, why_denied(error))
        except Exception as error:  # This includes a lack of memory or of file descriptors, which may pass too.
            log.debug("balancer_error", exc_info=not isinstance(error, AgentError))
            if has_answered:
                return step
            if never_connected(error):
                if may_lack_route:
                    return self._skip(step, "the instance has no route to Elastic Load Balancing")
                self._unconnected_since[balancer] = unconnected_since
            return step._replace(detail=explain(error, "balancer_unknown").message)

        if is_unused:
            return step._replace(state=SKIPPED, reason=None, detail="no load balancer uses it")
        if not has_answered:
            self._note_first_answer(balancer, targets)
        return self._judge(balancer, step._replace(attempts=1), targets)

    def _is_long_unconnected(self, balancer: Balancer) -> bool:
        since = self._unconnected_since.get(balancer)
        return since is not None and self._run.elapsed() - since >= bounds.NO_ROUTE

    def _is_network_up(self) -> bool:
        """A private subnet may have a way to Auto Scaling and none to the balancers' API. No wait would mend that."""
        try:
            return self._discovery.describe_group(self._machine.deadline(bounds.SLOW_CALL)) is not None
        except AgentError:
            return False

    def _judge(self, balancer: Balancer, step: StepState, targets: tuple[TargetHealth, ...]) -> StepState:
        instance_id = self._run.record.instance_id
        own = register.own_health(instance_id, targets)
        decision = register.decide(instance_id, targets, were_others_healthy=balancer.id in self._healthy_at_first)
        step = step._replace(detail=own.reason)

        if decision is Decision.ACCEPT_UNPROVED:
            warn(
                self._run,
                "balancer_warning",
                f"{balancer} does not call this instance healthy ({own.reason}), "
                "but its other targets, if any, are mostly not healthy either, so the launch is not failed for that",
            )
        if decision is not Decision.WAIT:
            return step._replace(state=SUCCEEDED, reason=None)

        if own.health in (Health.UNHEALTHY, Health.UNUSED):
            message = f"{balancer} does not call the instance healthy: {own.reason}"
            return step._replace(reason=Reason("target_unhealthy", message, _UNHEALTHY_HINT))
        return step

    def _note_first_answer(self, balancer: Balancer, targets: tuple[TargetHealth, ...]) -> None:
        if register.are_others_mostly_healthy(self._run.record.instance_id, targets):
            self._healthy_at_first.append(balancer.id)
            self._run.save_private(_HEALTHY_AT_FIRST, self._healthy_at_first)

    def _skip(self, step: StepState, why: str) -> StepState:
        warn(self._run, "balancer_warning", f"SUCCESS did not wait for {step.name}, as {why}")
        return step._replace(state=SKIPPED, reason=None, detail=why)

    def _stop(self, why: str, target: Target) -> Proof:
        """A scale-in is no fault of the launch, and FAILURE would roll the stack back. So no one hears of it.

        But a group that takes its health from the balancer also ends the instances that fail its check.
        """
        run = self._run
        has_failed_check = any(step.reason for step in run.steps)
        if has_failed_check and target is Target.TERMINATED:
            return Proof(steps=run.steps)

        proof = Proof(error=Reason("terminated", f"{why}, so the stack is told nothing"))
        run.decide(proof, silent=True)
        return proof

    def _give_up(self) -> Proof:
        for index, step in enumerate(self._run.steps):
            if is_due(step):
                self._note(index, step._replace(state=FAILED, reason=_reason_at_deadline(step)))
        return Proof(steps=self._run.steps)

    def _note(self, index: int, step: StepState) -> None:
        """The time is noted at each answer, so that after a reboot the wait goes on with what was left of it."""
        run = self._run
        is_news = step != run.steps[index]
        run.note_step(index, step._replace(seconds=run.elapsed()), sync=True)
        if is_news:
            log.info("balancer_answered", name=step.name, detail=step.detail)
            self._parts.publish(run.record)


def _reason_at_deadline(step: StepState) -> Reason:
    if step.reason:
        return step.reason
    if step.attempts == 0:
        message = f"{step.name} could not be asked before the launch's deadline: {step.detail}"
        return Reason("balancer_unknown", message, _UNKNOWN_HINT)
    message = f"{step.name} had not called the instance healthy by the launch's deadline: {step.detail}"
    return Reason("deadline_exceeded", message, _UNREGISTERED_HINT)
