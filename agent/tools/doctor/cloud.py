"""Checks of the instance's way to AWS. No call here can change or signal anything."""

from __future__ import annotations

import contextlib
import email.utils
import functools
import time
from collections.abc import Iterator
from typing import Callable, TypeVar

from agent.aws import http
from agent.aws.cloudformation import call_as_instance
from agent.aws.connection import Aws
from agent.aws.instance import NoCredentials
from agent.aws.tags import read_imds_tags
from agent.deadline import Deadline
from agent.durations import show_duration
from agent.errors import AgentError, Denied, Transient
from agent.redaction import public_url
from agent.retry import retry
from agent.signals import cloudformation, lifecycle
from agent.signals.discovery import Discovery, Hook, claims, is_codedeploys
from agent.state.request import Listening
from agent.tools.doctor.findings import FAILED, OK, SKIPPED, WARNING, Finding

CALL_SECONDS = 4
SKEW_SECONDS = 60
_STACK_TAG = "aws:cloudformation:logical-id"
T = TypeVar("T")


class Cloud:
    def __init__(self, aws: Aws, deadline: Deadline) -> None:
        self._aws, self._deadline = aws, deadline
        self._discovery = Discovery(aws, None)
        self._skews: list[float] = []

    def check_imds(self) -> Iterator[Finding]:
        facts = self._aws.instance.identity(self._deadline.at_most(CALL_SECONDS)).facts()
        yield Finding(OK, f"{facts['id']} in {facts['region']}, through IMDSv2")

    def check_credentials(self) -> Iterator[Finding]:
        try:
            keys = self._aws.instance.keys(self._deadline.at_most(CALL_SECONDS))
        except NoCredentials as error:  # a lone instance can do without; any check that cannot will say so
            yield Finding(WARNING, error.message, error.hint)
            return
        if keys.expires:
            yield Finding(OK, "the instance's role has credentials")
        else:
            fix = "unset AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY: a boot uses the instance's role"
            yield Finding(WARNING, "these checks use keys from the environment", fix)

    def services(self, listening: Listening) -> list[str]:
        """Those that a signal may need, as far as IMDS can show."""
        tags = read_imds_tags(self._aws, [_STACK_TAG], self._deadline)
        in_stack = listening.cloudformation and (tags is None or bool(tags or listening.stack))
        in_group = tags is None or bool(self._discovery.target(self._deadline))
        needed = {"autoscaling": in_group, "cloudformation": in_stack, "ec2": in_stack and tags is None}
        return [service for service, is_needed in needed.items() if is_needed]

    def check_endpoint(self, service: str) -> Iterator[Finding]:
        """Any answer shows the way, so this needs no permission. Its Date header shows AWS's time."""
        own = service in ("autoscaling", "cloudformation", "ec2")
        url = self._aws.endpoint(service, self._deadline, self._aws.own_region(self._deadline) if own else "")

        def knock(bound: Deadline) -> None:
            with http.request("GET", url, bound) as response:
                if date := email.utils.parsedate_tz(response.headers.get("Date", "")):
                    self._skews.append(time.time() - email.utils.mktime_tz(date))

        try:
            self._ask(knock)
        except AgentError as error:
            hint = error.hint
            if isinstance(error, Transient):
                hint += f"; a private subnet needs a NAT or a VPC endpoint for {service}"
            yield Finding(FAILED, f"{service}: {error.message}", hint)
        else:
            yield Finding(OK, f"{service} answers at {public_url(url)}")

    def check_clock(self) -> Iterator[Finding]:
        skew = min(self._skews, key=abs, default=None)
        if skew is None:
            yield Finding(SKIPPED, "no endpoint gave its time")
        elif abs(skew) <= SKEW_SECONDS:
            yield Finding(OK, "within a minute of AWS's")
        else:
            detail = f"{show_duration(abs(skew))} {'ahead of' if skew > 0 else 'behind'} AWS's"
            fix = "sync it with chrony and the Amazon Time Sync Service: the agent allows for it, other tools do not"
            yield Finding(WARNING, detail, fix)

    def check_stack(self, listening: Listening) -> Iterator[Finding]:
        if not listening.cloudformation:
            yield Finding(SKIPPED, "turned off in the config")
            return
        stack, resource = listening.stack, listening.resource
        if not (stack and resource):
            try:
                found = self._ask(self._discovery.stack) or ("", "")
            except Denied as error:
                yield Finding(FAILED, f"a stack could not be found: {error.message}", cloudformation.FIXES)
                return
            stack, resource = stack or found[0], resource or found[1]
        if not (stack and resource):
            yield Finding(OK, "the instance is not in a stack")
            return
        request = {"StackName": stack, "LogicalResourceId": resource}
        try:
            self._ask(lambda bound: call_as_instance(self._aws, "DescribeStackResource", bound, **request))
        except Denied:
            fix = "check that the role has cloudformation:SignalResource: `policy --other-stack` prints it"
            yield Finding(WARNING, f"stack {stack} does not accept this instance's identity", fix)
        except AgentError as error:
            yield Finding(FAILED, error.message, error.hint or "check the names of the stack and the resource")
        else:
            yield Finding(OK, f"{resource} in stack {stack} accepts this instance's identity")

    def check_hooks(self, listening: Listening) -> Iterator[Finding]:
        try:
            group = self._ask(self._discovery.group)
            if not group or not listening.lifecycle:
                yield Finding(SKIPPED, "turned off in the config" if group else "the instance is not in a group")
                return
            hooks = [hook for launch in (True, False) for hook in self._hooks(launch)]
        except Denied as error:
            yield Finding(FAILED, f"the group's hooks could not be found: {error.message}", lifecycle.FIXES)
            return
        for launch, key, patterns in (
            (True, "hook", listening.hooks),
            (False, "terminate_hook", listening.terminate_hooks),
        ):
            those = [hook for hook in hooks if hook.launch == launch and not is_codedeploys(hook.name)]
            if patterns and not any(claims(hook, patterns) for hook in those):
                names = ", ".join(hook.name for hook in those) or "none"
                fix = f"mend signals.lifecycle.{key}; {group} has: {names}"
                yield Finding(FAILED, f"no hook matches {', '.join(patterns)}", fix)
            for hook in those:
                if not claims(hook, patterns):
                    fix = f"to claim it, name it in signals.lifecycle.{key}" + ', or put "bootstrap" in its name' * (
                        not patterns
                    )
                    yield Finding(WARNING, f"{hook.name} is unclaimed, so it is left to its owner", fix)
                elif launch and hook.default_result == "CONTINUE":
                    detail = f"{hook.name} defaults to CONTINUE, so an instance that never answers goes into service"
                    yield Finding(WARNING, detail, "set its DefaultResult to ABANDON")
                else:
                    yield Finding(OK, f"{hook.name} is answered by the agent")
        if not hooks:
            yield Finding(OK, f"{group} has no hooks")

    def check_group_permissions(self) -> Iterator[Finding]:
        name = None
        with contextlib.suppress(AgentError):  # the check of the hooks reports that
            name = self._ask(self._discovery.group)
        if not name:
            return
        group = {"AutoScalingGroupName": name}
        instance = {"InstanceIds": [self._discovery.instance_id(self._deadline)]}
        for action, operation, request, loss in (
            ("DescribeAutoScalingInstances", "describe_auto_scaling_instances", instance, "a late hook can be missed"),
            ("DescribeWarmPool", "describe_warm_pool", group, "a return to a warm pool can be missed"),
        ):
            try:
                self._ask(functools.partial(self._discovery.call, operation, **request))
                yield Finding(OK, f"autoscaling:{action} is allowed")
            except Denied as error:
                yield Finding(WARNING, f"autoscaling:{action} is denied, so {loss}", error.hint)
        detail = "answering a hook and marking the instance unhealthy cannot be tried without doing it"
        yield Finding(SKIPPED, detail, "compare the role with `bootstrap-agent policy CONFIG`")

    def _hooks(self, launch: bool) -> list[Hook]:
        ours, others = self._ask(functools.partial(self._discovery.hooks, launch, ()))
        return ours + others

    def _ask(self, call: Callable[[Deadline], T]) -> T:
        bound = self._deadline.at_most(CALL_SECONDS)
        return retry(lambda: call(bound), bound, quiet=True)
