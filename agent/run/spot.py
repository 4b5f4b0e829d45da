"""What a Spot notice means for a drain: the instance leaves its balancers first, and `always` steps get their time."""

from __future__ import annotations

import contextlib

from agent.aws.instance import parse_time, read_notice
from agent.engine.limits import Limits
from agent.errors import AgentError
from agent.promise import bounds, drain
from agent.promise.record import RUNNING
from agent.run.balancer_exit import LEAVING_SECONDS, BalancerExit
from agent.signals.discovery import Discovery
from agent.state.run import Run

_IMDS_SECONDS = 2


class SpotNotice:
    def __init__(self, run: Run, discovery: Discovery, limits: Limits) -> None:
        self._run = run
        self._machine = run.machine
        self._discovery = discovery
        self._limits = limits

    def heed(self) -> None:
        """Do what comes before the drain's steps. Nothing that goes wrong here keeps them from running."""
        run = self._run
        termination = run.record.termination or {}
        if not termination.get("notice"):
            with contextlib.suppress(RuntimeError):  # No thread can be started.
                self._machine.in_background(self._watch_for_notice)
            return

        seconds_left = drain.notice_seconds(termination["until"], self._machine.wall_time())
        self._limits.keep_time_for_always(drain.seconds_before_always(seconds_left))

        may_leave = run.request.listening.load_balancer and not run.record.report_only
        has_begun_steps = run.record.planned
        if may_leave and not has_begun_steps:
            seconds = drain.seconds_for_requests(seconds_left)
            with self._limits.paused(seconds + LEAVING_SECONDS):
                deadline = self._limits.deadline
                BalancerExit(run, self._discovery).leave_all(deadline, seconds_for_requests=seconds)

    def _watch_for_notice(self) -> None:
        """A notice may come in the midst of a scale-in, and no hook delays it."""
        while self._run.record.state == RUNNING:
            with contextlib.suppress(AgentError):
                _, time = read_notice(self._discovery.aws.imds, self._machine.deadline(_IMDS_SECONDS), with_spot=True)
                if time:
                    seconds_left = drain.notice_seconds(parse_time(time), self._machine.wall_time())
                    self._limits.keep_time_for_always(drain.seconds_before_always(seconds_left))
                    return
            self._machine.deadline().sleep(bounds.POLL)
