"""Checks of the instance's way to AWS. No call here can change or signal anything."""

from __future__ import annotations

import email.utils
import functools
import time
from collections.abc import Iterator
from typing import Callable, TypeVar

from agent.aws import http
from agent.aws.cloudformation import call_as_instance
from agent.aws.instance import NoCredentials
from agent.aws.tags import read_imds_tags
from agent.deadline import Deadline
from agent.durations import show_duration
from agent.errors import AgentError, Denied, Transient
from agent.redaction import public_url
from agent.retry import retry
from agent.signals import cloudformation, lifecycle
from agent.signals.discovery import Discovery, Hook, claims, is_codedeploys
from agent.state.boot_line import LEFT_WAITING
from agent.state.request import Listening
from agent.tools.doctor.findings import FAILED, OK, SKIPPED, WARNING, Finding

CALL_SECONDS = 4
SKEW_SECONDS = 60
_STACK_TAG = "aws:cloudformation:logical-id"
# These services are called in the instance's own region, whatever region the environment names.
_SIGNAL_SERVICES = ("autoscaling", "cloudformation", "ec2")
T = TypeVar("T")


class CloudChecks:
    def __init__(self, discovery: Discovery, deadline: Deadline) -> None:
        self._aws = discovery.aws
        self._deadline = deadline
        self._discovery = discovery
        self._skews: list[float] = []  # Our clock was this many seconds ahead of each endpoint's.

    def check_imds(self) -> Iterator[Finding]:
        facts = self._aws.instance.identity(self._deadline.at_most(CALL_SECONDS)).facts()
        yield Finding(OK, f"{facts['id']} in {facts['region']}, through IMDSv2")

    def check_credentials(self) -> Iterator[Finding]:
        try:
            keys = self._aws.instance.keys(self._deadline.at_most(CALL_SECONDS))
        except NoCredentials as error:
            # An instance on its own can do without a role. Any check that needs one will fail.
            yield Finding(WARNING, error.message, error.hint)
            return
        if keys.expires:
            yield Finding(OK, "the instance's role has credentials")
        else:
            fix = "unset AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY: a boot uses the instance's role"
            yield Finding(WARNING, "these checks use keys from the environment", fix)

    def services(self, listening: Listening) -> list[str]:
        """Return the services that a signal may need, as far as IMDS can show."""
        tags = read_imds_tags(self._aws, [_STACK_TAG], self._deadline)
        if tags is None:
            # IMDS does not show the tags, so anything is possible, and only EC2 can name the stack.
            if listening.cloudformation:
                return ["autoscaling", "cloudformation", "ec2"]
            return ["autoscaling"]

        services = []
        target_state = self._discovery.target(self._deadline)
        if target_state:
            services.append("autoscaling")
        if listening.cloudformation and (tags or listening.stack):
            services.append("cloudformation")
        return services

    def check_endpoint(self, service: str) -> Iterator[Finding]:
        """Any answer shows that the endpoint can be reached, so this needs no permission."""
        region = self._aws.own_region(self._deadline) if service in _SIGNAL_SERVICES else ""
        url = self._aws.endpoint(service, self._deadline, region)
        try:
            self._call_with_retries(functools.partial(self._measure_skew, url))
        except AgentError as error:
            hint = error.hint
            if isinstance(error, Transient):
                hint += f"; a private subnet needs a NAT or a VPC endpoint for {service}"
            yield Finding(FAILED, f"{service}: {error.message}", hint)
        else:
            yield Finding(OK, f"{service} answers at {public_url(url)}")

    def _measure_skew(self, url: str, deadline: Deadline) -> None:
        with http.request("GET", url, deadline) as response:
            date = email.utils.parsedate_tz(response.headers.get("Date", ""))
            if date:
                self._skews.append(time.time() - email.utils.mktime_tz(date))

    def check_clock(self) -> Iterator[Finding]:
        if not self._skews:
            yield Finding(SKIPPED, "no endpoint gave its time")
            return
        skew = min(self._skews, key=abs)
        if abs(skew) <= SKEW_SECONDS:
            yield Finding(OK, "within a minute of AWS's")
            return
        direction = "ahead of" if skew > 0 else "behind"
        fix = "sync it with chrony and the Amazon Time Sync Service: the agent allows for it, other tools do not"
        yield Finding(WARNING, f"{show_duration(abs(skew))} {direction} AWS's", fix)

    def check_stack(self, listening: Listening) -> Iterator[Finding]:
        if not listening.cloudformation:
            yield Finding(SKIPPED, "turned off in the config")
            return

        stack = listening.stack
        resource = listening.resource
        if not stack or not resource:
            try:
                discovered = self._call_with_retries(self._discovery.stack)
            except Denied as error:
                yield Finding(FAILED, f"a stack could not be found: {error.message}", cloudformation.FIXES)
                return
            own_stack, own_resource = discovered or ("", "")
            stack = stack or own_stack
            resource = resource or own_resource

        if stack and resource:
            yield self._check_identity_is_accepted(stack, resource)
        else:
            yield Finding(OK, "the instance is not in a stack")

    def _check_identity_is_accepted(self, stack: str, resource: str) -> Finding:
        def describe_resource(deadline: Deadline) -> None:
            call_as_instance(self._aws, "DescribeStackResource", deadline, StackName=stack, LogicalResourceId=resource)

        try:
            self._call_with_retries(describe_resource)
        except Denied:
            fix = "check that the role has cloudformation:SignalResource: `policy --other-stack` prints it"
            return Finding(WARNING, f"stack {stack} does not accept this instance's identity", fix)
        except AgentError as error:
            return Finding(FAILED, error.message, error.hint or "check the names of the stack and the resource")
        return Finding(OK, f"{resource} in stack {stack} accepts this instance's identity")

    def check_hooks(self, listening: Listening) -> Iterator[Finding]:
        try:
            group = self._call_with_retries(self._discovery.group)
            if not group:
                yield Finding(SKIPPED, "the instance is not in a group")
                return
            if not listening.lifecycle:
                yield Finding(SKIPPED, "turned off in the config")
                return
            launch_hooks = self._hooks(launch=True)
            terminate_hooks = self._hooks(launch=False)
        except Denied as error:
            yield Finding(FAILED, f"the group's hooks could not be found: {error.message}", lifecycle.FIXES)
            return

        if listening.report_only:
            yield from _check_none_is_ours(group, launch_hooks + terminate_hooks, listening)
            return

        yield from _check_claims(group, launch_hooks, "hook", listening.hooks)
        yield from _check_claims(group, terminate_hooks, "terminate_hook", listening.terminate_hooks)
        if not launch_hooks and not terminate_hooks:
            yield Finding(OK, f"{group} has no hooks")

    def _hooks(self, launch: bool) -> list[Hook]:
        claimed, unclaimed = self._call_with_retries(functools.partial(self._discovery.hooks, launch, ()))
        return claimed + unclaimed

    def check_group_permissions(self) -> Iterator[Finding]:
        try:
            group = self._call_with_retries(self._discovery.group)
        except AgentError:
            return  # The check of the hooks reports this error.
        if not group:
            return

        instance_id = self._discovery.instance_id(self._deadline)
        describe_instance = functools.partial(
            self._discovery.call, "describe_auto_scaling_instances", InstanceIds=[instance_id]
        )
        yield self._check_permission("DescribeAutoScalingInstances", describe_instance, "a late hook can be missed")

        consequence = "SUCCESS cannot wait for a load balancer, and a health check can remove every instance at once"
        yield self._check_permission("DescribeAutoScalingGroups", self._discovery.group_settings, consequence)

        detail = "answering a hook and marking the instance unhealthy cannot be tried without doing it"
        yield Finding(SKIPPED, detail, "compare the role with `bootstrap-agent policy CONFIG`")

    def _check_permission(self, action: str, call: Callable[[Deadline], object], consequence: str) -> Finding:
        try:
            self._call_with_retries(call)
        except Denied as error:
            return Finding(WARNING, f"autoscaling:{action} is denied, so {consequence}", error.hint)
        return Finding(OK, f"autoscaling:{action} is allowed")

    def _call_with_retries(self, call: Callable[[Deadline], T]) -> T:
        deadline = self._deadline.at_most(CALL_SECONDS)
        return retry(lambda: call(deadline), deadline, quiet=True)


def _check_none_is_ours(group: str, hooks: list[Hook], listening: Listening) -> Iterator[Finding]:
    ours = [hook for hook in hooks if claims(hook, listening.hook_patterns(hook.launch))]
    for hook in ours:
        yield Finding(FAILED, f"{hook.name} {LEFT_WAITING}", "delete the hook, or drop the flag")
    if not ours:
        yield Finding(OK, f"{group} has no hook that waits for the agent")


def _check_claims(group: str, hooks: list[Hook], key: str, patterns: tuple[str, ...]) -> Iterator[Finding]:
    """Say which of a group's hooks the agent will answer. The patterns are the config's signals.lifecycle.KEY."""
    hooks = [hook for hook in hooks if not is_codedeploys(hook.name)]
    claimed = [hook for hook in hooks if claims(hook, patterns)]
    if patterns and not claimed:
        names = ", ".join(hook.name for hook in hooks) or "none"
        fix = f"mend signals.lifecycle.{key}; {group} has: {names}"
        yield Finding(FAILED, f"no hook matches {', '.join(patterns)}", fix)

    for hook in hooks:
        if hook not in claimed:
            fix = f"to claim it, name it in signals.lifecycle.{key}"
            if not patterns:
                fix += ', or put "bootstrap" in its name'
            yield Finding(WARNING, f"{hook.name} is unclaimed, so it is left to its owner", fix)
        elif hook.launch and hook.default_result == "CONTINUE":
            detail = f"{hook.name} defaults to CONTINUE, so an instance that never answers goes into service"
            yield Finding(WARNING, detail, "set its DefaultResult to ABANDON")
        else:
            yield Finding(OK, f"{hook.name} is answered by the agent")
