"""Checks that the agent's signal goes to what waits for it, and that this waits long enough."""

from __future__ import annotations

from typing import NamedTuple

from agent.cfn.metadata import INIT
from agent.durations import HOUR, MINUTE, show_duration
from agent.tools.wiring.findings import Findings
from agent.tools.wiring.launch import Launch
from agent.tools.wiring.resources import GROUP, Resource, Resources
from agent.tools.wiring.symbols import ACCOUNT, PARTITION, REGION, STACK_ID, STACK_NAME, is_known
from agent.tools.wiring.timeouts import advised_seconds, check_timeout
from agent.tools.wiring.values import Value

_WAIT_CONDITION = "AWS::CloudFormation::WaitCondition"
_WAIT_HANDLE = "AWS::CloudFormation::WaitConditionHandle"
_DEFAULT_SECONDS = 5 * MINUTE
_LONGEST_CREATION = 12 * HOUR
_LONGEST_PAUSE = HOUR


class Wait(NamedTuple):
    name: str
    timeout: Value
    longest: int  # CloudFormation refuses a longer timeout.
    is_in_seconds: bool = False  # Otherwise it is written as PT5M is.


def waits_of(resource: Resource) -> list[Wait]:
    """Return each way in which the stack waits for signals to this resource."""
    waits = []
    if _waits_at_creation(resource):
        timeout = resource.body["CreationPolicy"]["ResourceSignal"]["Timeout"]
        waits.append(Wait("the CreationPolicy's Timeout", timeout, _LONGEST_CREATION))

    rolling = _rolling_update(resource)
    if rolling and rolling["WaitOnResourceSignals"].is_true:
        waits.append(Wait("the rolling update's PauseTime", rolling["PauseTime"], _LONGEST_PAUSE))
    return waits


def _waits_at_creation(resource: Resource) -> bool:
    signal = resource.body["CreationPolicy"]["ResourceSignal"]
    return not signal.is_absent and signal["Count"].whole_number() != 0


def _is_replaced_whole(resource: Resource) -> bool:
    return resource.body["UpdatePolicy"]["AutoScalingReplacingUpdate"]["WillReplace"].is_true


def _rolling_update(resource: Resource) -> Value | None:
    """WillReplace takes precedence over a rolling update."""
    rolling = resource.body["UpdatePolicy"]["AutoScalingRollingUpdate"]
    if rolling.is_absent or _is_replaced_whole(resource):
        return None
    return rolling


class SignalCheck:
    def __init__(self, owner: Resource, resources: Resources, launch: Launch, findings: Findings) -> None:
        self._owner = owner
        self._resources = resources
        self._launch = launch
        self._findings = findings
        self._listening = launch.listening
        self._is_own_stack = self._listening.stack in ("", STACK_NAME, STACK_ID)
        # This resource gets the signal. Unless one is named, the agent finds the owner in the instance's tags.
        self._target = resources.by_id.get(self._listening.resource or owner.id)

    @property
    def is_awaited(self) -> bool:
        """Return whether the stack waits for a signal that only the agent will send."""
        is_signalling = self._listening.cloudformation and not self._launch.is_report_only
        if not is_signalling or self._launch.has_own_signal:
            return False
        return bool(self._target and waits_of(self._target))

    def check(self) -> None:
        if self._launch.options.init:
            self._check_init_resource()
        if self._launch.is_report_only:
            self._check_unsignalled("--report-only signals nothing", "call cfn-signal while the flag is on")
            return

        if self._listening.wait_handle:
            self._check_wait_handle()
        if not self._listening.cloudformation:
            self._check_unsignalled("the config has signals.cloudformation: false", "remove the wait, or that setting")
            return

        self._check_stack()
        self._check_resource()
        # The owner's waits are checked even under a wrong --resource, as they count once that is mended.
        self._check_waits(self._owner)
        if self._target and self._target is not self._owner:
            self._check_waits(self._target)
        if self._owner.type == GROUP:
            self._check_update_policy()
            self._check_count()

    def _check_unsignalled(self, why: str, fix: str) -> None:
        waits = waits_of(self._owner)
        if waits and not self._launch.has_own_signal:
            message = f"the stack waits for signals to {self._owner.id}, but {why}, and no cfn-signal is seen: {fix}"
            self._findings.warn(waits[0].timeout.position, "unsignalled", message)

    def _check_stack(self) -> None:
        if self._is_own_stack:
            return
        stack = self._listening.stack
        position = self._launch.position_of("--stack")
        fix = "write ${AWS::StackName}, under Fn::Sub"
        if stack in (REGION, ACCOUNT, PARTITION):
            self._findings.error(position, "stack", f"{stack} is not the name of a stack: {fix}")
            return
        advice = f"if so, {fix}; if not, the role needs cloudformation:SignalResource on it"
        self._findings.not_checked(position, f"whether {stack} is this stack: {advice}")

    def _check_resource(self) -> None:
        name = self._listening.resource
        owner = self._owner
        position = self._launch.position_of("--resource")
        referred = self._resources.named_by(name)
        if not self._target and referred:
            message = f"--resource takes a logical id, not a resource's own name or a Ref: write {referred[0].id}"
            self._findings.error(position, "resource", message, is_sure=self._is_own_stack)
        elif not is_known(name):
            self._findings.not_checked(position, f"the resource to signal, as {name} is not known here")
        elif not self._target or not self._resources.is_created(self._target):
            message = f"the stack has no resource {name} to signal: write --resource {owner.id}"
            self._findings.error(position, "resource", message, is_sure=self._is_own_stack)
        elif self._target is not owner and waits_of(owner) and not self._launch.has_own_signal:
            message = f"the signal goes to {name}, but {owner.id} waits for it: write --resource {owner.id}"
            self._findings.error(position, "resource", message)
        elif not waits_of(self._target):
            self._explain_no_wait(self._target)

    def _explain_no_wait(self, target: Resource) -> None:
        """A group may rely on its hook alone, and any instance on a wait handle or its own cfn-signal."""
        is_named = bool(self._listening.stack or self._listening.resource)
        has_other_listener = (
            self._owner.type == GROUP or bool(self._listening.wait_handle) or self._launch.has_own_signal
        )
        if has_other_listener and not is_named:
            return
        fix = "give it a CreationPolicy with a ResourceSignal"
        if target is not self._owner and target.type != _WAIT_CONDITION:
            fix = f"write --resource {self._owner.id}"
        message = f"the stack does not wait for a signal to {target.id}, so a failed boot does not fail it: {fix}"
        self._findings.warn(self._launch.position_of("--resource"), "no wait", message)

    def _check_waits(self, resource: Resource) -> None:
        for wait in waits_of(resource):
            self._check_wait(wait)

    def _check_wait(self, wait: Wait) -> None:
        position = wait.timeout.position
        seconds = wait.timeout.seconds(_DEFAULT_SECONDS)
        if seconds is not None and seconds > wait.longest:
            message = (
                f"{wait.name} may be {show_duration(wait.longest)} at most: lower it, and keep the deadline under it"
            )
            self._findings.error(position, "too long", message)
            return

        advised = min(advised_seconds(self._launch), wait.longest)
        fix = f"set it to {advised}" if wait.is_in_seconds else f"set it to PT{advised // MINUTE}M"
        if advised == wait.longest:
            fix = f"as it can be {show_duration(wait.longest)} at most, shorten the config's deadline"
        what = f"{wait.name} (left at its default)" if wait.timeout.is_absent else wait.name
        harm = "the stack gives up on a slow boot that is still healthy"
        check_timeout(what, seconds, position, self._launch, self._findings, harm=harm, fix=fix)

    def _check_update_policy(self) -> None:
        policy = self._owner.body["UpdatePolicy"]
        if _is_replaced_whole(self._owner) and not _waits_at_creation(self._owner):
            message = "the new group replaces the old one whatever its boots come to: add a CreationPolicy"
            self._findings.warn(policy["AutoScalingReplacingUpdate"].position, "WillReplace", message)

        rolling = _rolling_update(self._owner)
        if not rolling:
            return
        switch = rolling["WaitOnResourceSignals"]
        if switch.is_unknown:
            self._findings.not_checked(switch.position, "WaitOnResourceSignals, as its value is not known here")
        elif not switch.is_true:
            pause = f"PT{min(advised_seconds(self._launch), _LONGEST_PAUSE) // MINUTE}M"
            message = (
                "the rolling update does not wait for signals, so a failed boot does not roll it back: "
                f"set WaitOnResourceSignals: true, with a PauseTime such as {pause}"
            )
            self._findings.warn(switch.position, "WaitOnResourceSignals", message)

    def _check_count(self) -> None:
        """Each instance signals once."""
        if not _waits_at_creation(self._owner):
            return
        properties = self._owner.properties
        count = self._owner.body["CreationPolicy"]["ResourceSignal"]["Count"]
        wanted = count.whole_number(1)
        size = properties["DesiredCapacity"].or_else(properties["MinSize"]).whole_number()
        if wanted is None or size is None or wanted == size:
            return

        # With mixed instances, the capacity may be in weights or in CPUs.
        is_in_instances = properties["MixedInstancesPolicy"].is_absent
        if wanted > size:
            harm = "its creation can time out"
        elif is_in_instances:
            harm = "it can be complete before the others have failed"
        else:
            return
        message = f"the stack waits for a Count of {wanted}, but the group starts {size}, so {harm}: make them equal"
        self._findings.warn(count.position, "Count", message)

    def _check_wait_handle(self) -> None:
        url = self._listening.wait_handle
        position = self._launch.position_of("--wait-handle")
        named = self._resources.named_by(url)
        if not named:
            self._findings.not_checked(position, "what waits for the wait handle, as it is not one of this template's")
            return
        if named[0].type != _WAIT_HANDLE:
            self._findings.error(position, "handle", f"{named[0].id} is no wait handle: refer to an {_WAIT_HANDLE}")
            return

        conditions = self._resources.of_type(_WAIT_CONDITION)
        waiting = [condition for condition in conditions if condition.properties["Handle"].string == url]
        if not waiting:
            message = f"nothing waits for {named[0].id}: make it the Handle of an {_WAIT_CONDITION}"
            self._findings.warn(position, "handle", message)
        for condition in waiting:
            timeout = condition.properties["Timeout"]
            self._check_wait(Wait("the wait condition's Timeout", timeout, _LONGEST_CREATION, is_in_seconds=True))

    def _check_init_resource(self) -> None:
        name = self._launch.options.init_resource or self._listening.resource or self._owner.id
        position = self._launch.position_of("--init")
        if not is_known(name):
            self._findings.not_checked(position, f"whether the resource has {INIT}, as its name is not known here")
            return

        holders = [each.id for each in self._resources.by_id.values() if not each.body["Metadata"][INIT].is_absent]
        if name in holders:
            return
        fix = f"write --init-resource {' or '.join(holders)}" if holders else "add it, or give `run` a config"
        message = f"--init reads {name}, which has no {INIT}: {fix}"
        self._findings.error(position, "init", message, is_sure=self._is_own_stack)
