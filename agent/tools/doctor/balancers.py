"""Checks that the agent can ask the group's load balancers about this instance, and shows what they say."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Callable, TypeVar

from agent.aws.instance import is_spot
from agent.deadline import Deadline
from agent.durations import show_duration
from agent.errors import AgentError, Denied, Transient
from agent.promise.group_description import Balancer, Health
from agent.promise.register import own_health
from agent.retry import retry
from agent.signals.discovery import Discovery
from agent.signals.handover import why_denied
from agent.state.request import Listening
from agent.tools.doctor.cloud import CALL_SECONDS
from agent.tools.doctor.findings import FAILED, OK, SKIPPED, WARNING, Finding

T = TypeVar("T")


class BalancerChecks:
    def __init__(self, discovery: Discovery, deadline: Deadline) -> None:
        self._discovery = discovery
        self._deadline = deadline

    def check_balancers(self, listening: Listening, has_drain: bool) -> Iterator[Finding]:
        if not listening.load_balancer:
            yield Finding(SKIPPED, "turned off in the config")
            return
        try:
            group = self._call_with_retries(self._discovery.group_settings)
        except AgentError:
            yield Finding(SKIPPED, "the group could not be described")  # Another check reports why.
            return

        if group is None:
            yield Finding(SKIPPED, "the instance is not in a group")
        elif not group.balancers:
            yield Finding(SKIPPED, "the group has none")
        else:
            for balancer in group.balancers:
                yield self._check_balancer(balancer)
                if has_drain:
                    yield self._check_delay(balancer)
            yield from self._note_spot()

    def _check_delay(self, balancer: Balancer) -> Finding:
        try:
            delay = self._call_with_retries(functools.partial(self._discovery.balancers.deregistration_delay, balancer))
        except AgentError as error:
            detail = f"a drain whose hook does not open waits for an hour, as the delay is unknown: {error.message}"
            return Finding(WARNING, detail, error.hint)
        return Finding(OK, f"on_terminate waits while {balancer} drains the instance, for {show_duration(delay)}")

    def _note_spot(self) -> Iterator[Finding]:
        if is_spot(self._discovery.aws.imds, self._deadline.at_most(CALL_SECONDS)):
            detail = "leaving a balancer at a Spot notice cannot be tried without doing it"
            yield Finding(SKIPPED, detail, "compare the role with `bootstrap-agent policy CONFIG --spot-balancer NAME`")

    def _check_balancer(self, balancer: Balancer) -> Finding:
        client = self._discovery.balancers
        try:
            targets = self._call_with_retries(functools.partial(client.targets, balancer))
            is_in_use = self._call_with_retries(functools.partial(client.is_in_use, balancer))
        except Denied as error:
            return Finding(WARNING, f"SUCCESS may not wait for {balancer}, as {why_denied(error)}", error.hint)
        except Transient as error:
            fix = "a private subnet needs a NAT or a VPC endpoint for elasticloadbalancing"
            return Finding(FAILED, f"{balancer} cannot be asked: {error.message}", fix)

        if not is_in_use:
            return Finding(OK, f"no load balancer uses {balancer}, so SUCCESS does not wait for it")
        own = own_health(self._discovery.instance_id(self._deadline), targets)
        if own.health is Health.UNHEALTHY:
            fix = "compare its health check with what the application answers, and check the security groups"
            return Finding(WARNING, f"{balancer} says: {own.reason}", fix)
        return Finding(OK, f"{balancer} says: {own.reason}")

    def _call_with_retries(self, call: Callable[[Deadline], T]) -> T:
        deadline = self._deadline.at_most(CALL_SECONDS)
        return retry(lambda: call(deadline), deadline, quiet=True)
