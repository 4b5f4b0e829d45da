"""Checks a group's lifecycle hooks against the agent that is to answer them."""

from __future__ import annotations

import math

from agent.config.settings import Settings
from agent.durations import show_duration
from agent.steps.options import options_of
from agent.tools.wiring.findings import Findings
from agent.tools.wiring.group_hooks import LAUNCHING, TERMINATING, TemplateHook, by_owner, hooks_of
from agent.tools.wiring.launch import Launch
from agent.tools.wiring.resources import Resource, Resources
from agent.tools.wiring.timeouts import START_SECONDS, advised_seconds, check_timeout

_DEFAULT_HEARTBEAT_SECONDS = 3600
_ADVISED_HEARTBEAT_SECONDS = 300
# However many heartbeats come, Auto Scaling ends a hook's wait after this many of its timeouts.
_MOST_TIMEOUTS = 100
_WHOLE_WAIT = f"the hook's whole wait ({_MOST_TIMEOUTS} times its HeartbeatTimeout)"


class HookCheck:
    def __init__(self, group: Resource, resources: Resources, launch: Launch, findings: Findings) -> None:
        self._group = group
        self._resources = resources
        self._launch = launch
        self._findings = findings
        self._hooks = hooks_of(group, resources)
        self._launch_hooks = by_owner(self._hooks, LAUNCHING, launch.listening.hooks)
        self._termination_hooks = by_owner(self._hooks, TERMINATING, launch.listening.terminate_hooks)

    @property
    def must_answer_launch_hook(self) -> bool:
        is_answering = self._launch.listening.lifecycle and not self._launch.is_report_only
        return is_answering and bool(self._launch_hooks.ours)

    def check(self) -> None:
        unreadable = [hook for hook in self._hooks if hook.transition not in (LAUNCHING, TERMINATING)]
        for hook in unreadable:
            self._findings.not_checked(hook.settings.position, "this hook, as its LifecycleTransition is not known")

        if self._launch.is_report_only:
            self._check_unanswered("--report-only answers no hook", "remove the hook until the flag is off")
            return
        if not self._launch.listening.lifecycle:
            self._check_unanswered("the config has signals.lifecycle: false", "remove the hook, or that setting")
            return

        self._name_unclear_hooks(self._launch_hooks.unclear)
        for hook in self._launch_hooks.ours:
            self._check_launch_hook(hook)
        may_have_hook = bool(self._launch_hooks.ours or self._launch_hooks.unclear or unreadable)
        if not may_have_hook:
            self._explain_missing_launch_hook()
            self._check_grace_period()
        if self._launch.config.plan.sections["on_terminate"] and not unreadable:
            self._check_termination_hooks()

    def _name_unclear_hooks(self, hooks: list[TemplateHook]) -> None:
        for hook in hooks:
            why = "its name is made up at deployment" if hook.name.is_absent else "a name is not known here"
            advice = 'if it should, write out a LifecycleHookName with "bootstrap" in it'
            message = f"whether the agent answers the hook {hook.label}, as {why}: {advice}"
            self._findings.not_checked(hook.name.position, message)

    def _check_unanswered(self, why: str, fix: str) -> None:
        self._name_unclear_hooks(self._launch_hooks.unclear)
        if self._launch.userdata.mentions("complete-lifecycle-action"):
            return
        for hook in self._launch_hooks.ours:
            is_fatal = hook.default_result == "ABANDON"
            result = "is abandoned" if is_fatal else "waits for it to time out"
            message = f"{why}, so with the hook {hook.label} every launch {result}: {fix}"
            is_sure = is_fatal and not self._may_have_other_owner(hook)
            self._findings.error(hook.name.position, "unanswered", message, is_sure=is_sure)
        for hook in self._termination_hooks.ours:
            message = f"{why}, so with the hook {hook.label} every scale-in waits for it to time out: {fix}"
            self._findings.warn(hook.name.position, "unanswered", message)

    def _check_launch_hook(self, hook: TemplateHook) -> None:
        default_result = hook.settings["DefaultResult"]
        if default_result.is_unknown:
            self._findings.not_checked(default_result.position, "DefaultResult, as its value is not known here")
        elif hook.default_result == "CONTINUE":
            message = "with DefaultResult CONTINUE, an instance that never answers goes into service: set it to ABANDON"
            self._findings.warn(default_result.position, "DefaultResult", message)
        self._check_heartbeat_timeout(hook)

    def _check_heartbeat_timeout(self, hook: TemplateHook) -> None:
        timeout = hook.settings["HeartbeatTimeout"]
        seconds = timeout.whole_number(_DEFAULT_HEARTBEAT_SECONDS)
        if seconds is not None and seconds < START_SECONDS:
            message = (
                f"a HeartbeatTimeout of {seconds} can run out while the instance starts or reboots, "
                f"as nothing sends heartbeats then: set it to {_ADVISED_HEARTBEAT_SECONDS} or more"
            )
            self._findings.warn(timeout.position, "HeartbeatTimeout", message)
        advised = math.ceil(advised_seconds(self._launch) / _MOST_TIMEOUTS)
        check_timeout(
            _WHOLE_WAIT if seconds is not None else "HeartbeatTimeout",
            None if seconds is None else seconds * _MOST_TIMEOUTS,
            timeout.position,
            self._launch,
            self._findings,
            harm="a slow boot gets the hook's DefaultResult",
            fix=f"raise HeartbeatTimeout to {max(advised, _ADVISED_HEARTBEAT_SECONDS)}",
        )

    def _explain_missing_launch_hook(self) -> None:
        misnamed = [hook for hook in self._launch_hooks.others if not self._may_have_other_owner(hook)]
        for hook in misnamed:
            self._report_misnamed(hook)
        if len(misnamed) == 1:
            # It is likely meant for the agent, so its other faults are named now, not after it is renamed.
            self._check_launch_hook(misnamed[0])
        if misnamed:
            return

        name = " or ".join(self._launch.listening.hooks) or "bootstrap-launch"
        message = (
            f"{self._group.id} has no launch hook for the agent, so an instance serves before its verdict: "
            f"add one named {name}, with DefaultResult: ABANDON"
        )
        self._findings.warn(self._group.position, "no hook", message)

    def _report_misnamed(self, hook: TemplateHook) -> None:
        patterns = self._launch.listening.hooks
        if patterns:
            why = f"it is told to answer {', '.join(patterns)}"
            fix = "make the two names agree"
        else:
            why = 'its name has no "bootstrap"'
            fix = f"rename it, or give `run` --lifecycle-hook {hook.label}"
            if not self._launch.is_config_known:
                why += " (the config may yet name it)"

        is_fatal = hook.default_result == "ABANDON"
        result = "is abandoned" if is_fatal else "waits for it to time out"
        message = (
            f"the agent does not answer the hook {hook.label}, as {why}; "
            f"unless something else does, every launch {result}: {fix}"
        )
        self._findings.error(hook.name.position, "name", message, is_sure=is_fatal and bool(patterns))

    def _may_have_other_owner(self, hook: TemplateHook) -> bool:
        if not hook.settings["NotificationTargetARN"].is_absent:
            return True
        if self._launch.userdata.mentions("complete-lifecycle-action"):
            return True
        for rule in self._resources.of_type("AWS::Events::Rule"):
            if "aws.autoscaling" in rule.properties["EventPattern"]["source"].strings():
                return True
        return False

    def _check_grace_period(self) -> None:
        """With no hook, the instance is in service while it boots."""
        properties = self._group.properties
        has_balancer_check = "ELB" in properties["HealthCheckType"].string
        if not has_balancer_check or self._launch_hooks.others:
            return
        period = properties["HealthCheckGracePeriod"]
        check_timeout(
            "HealthCheckGracePeriod",
            period.whole_number(0),
            period.position,
            self._launch,
            self._findings,
            harm="the group can replace an instance that is still booting",
            fix=f"add the launch hook, raise it to {advised_seconds(self._launch)}",
        )

    def _check_termination_hooks(self) -> None:
        hooks = self._termination_hooks
        self._name_unclear_hooks(hooks.unclear)
        if not hooks.ours and not hooks.unclear:
            name = " or ".join(self._launch.listening.terminate_hooks) or "bootstrap-terminate"
            message = f"{self._group.id} has no termination hook for the agent, so nothing waits for on_terminate"
            self._findings.warn(self._group.position, "no termination hook", f"{message}: add one named {name}")

        deadline = self._launch.duration_setting("drain_deadline", options_of(Settings)["drain_deadline"].default)
        for hook in hooks.ours:
            timeout = hook.settings["HeartbeatTimeout"]
            seconds = timeout.whole_number(_DEFAULT_HEARTBEAT_SECONDS)
            if seconds is None or deadline is None:
                self._findings.not_checked(timeout.position, "HeartbeatTimeout against drain_deadline: one is unknown")
            elif seconds * _MOST_TIMEOUTS < deadline:
                message = (
                    f"{_WHOLE_WAIT} is under the drain_deadline of {show_duration(deadline)}, so a slow drain "
                    f"is cut off: raise HeartbeatTimeout to {math.ceil(deadline / _MOST_TIMEOUTS)}"
                )
                self._findings.warn(timeout.position, "drain", message)
