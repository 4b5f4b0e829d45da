"""Finds each group and instance of a template, and puts it through all the checks."""

from __future__ import annotations

import functools

from agent.config.problems import Position, Problem
from agent.config.reader import Map
from agent.tools.preflight.programs import AGENT
from agent.tools.wiring.deployments import Outcome, check_every_deployment
from agent.tools.wiring.findings import Findings
from agent.tools.wiring.group_hooks import hooks_of
from agent.tools.wiring.hooks import HookCheck
from agent.tools.wiring.launch import Given, Launch, launching_calls
from agent.tools.wiring.launchers import Launcher, launchers_of
from agent.tools.wiring.permissions import RoleCheck
from agent.tools.wiring.resolver import Resolver, section
from agent.tools.wiring.resources import GROUP, INSTANCE, LAUNCH_CONFIGURATION, LAUNCH_TEMPLATE, Resource, Resources
from agent.tools.wiring.stack_signal import SignalCheck
from agent.tools.wiring.symbols import symbol
from agent.tools.wiring.userdata import TemplateUserdata

# These transforms leave the resources that are checked here as they are written.
_HARMLESS_TRANSFORMS = ("AWS::Serverless", "AWS::LanguageExtensions", "AWS::SecretsManager")


def check_wiring(top: Map, text: str, given: Given) -> Outcome:
    return _Wiring(top, text.split("\n"), given).check()


class _Wiring:
    def __init__(self, top: Map, file_lines: list[str], given: Given) -> None:
        self._top = top
        self._file_lines = file_lines
        self._given = given
        self._unexpanded = _unexpanded(top)
        self._used_sources: set[str] = set()  # These are the launch templates and configurations that are in use.

    def check(self) -> Outcome:
        resources = Resources(Resolver(self._top, self._file_lines, [], uses_defaults=True))
        outcomes = [self._outcome_of(owner) for owner in resources.of_type(GROUP, INSTANCE)]
        for source in resources.of_type(LAUNCH_TEMPLATE, LAUNCH_CONFIGURATION):
            if source.id not in self._used_sources:
                outcomes.append(self._outcome_of(source))

        message = (
            "not checked: the groups, hooks and policies that this adds or changes; validate the processed template"
        )
        problems = [Problem(position, message, warning=True) for position in self._unexpanded]
        for outcome in outcomes:
            problems += outcome.problems
        return Outcome(problems, any(outcome.has_checked for outcome in outcomes))

    def _outcome_of(self, owner: Resource) -> Outcome:
        check = functools.partial(self._check_owner, owner.id)
        return check_every_deployment(self._top, self._file_lines, check, owner.position)

    def _check_owner(self, name: str, resolver: Resolver) -> Findings | None:
        resources = Resources(resolver)
        owner = resources.by_id[name]
        if not resources.is_created(owner):
            return None

        findings = Findings()
        for launcher in launchers_of(owner, resources):
            if launcher.source:
                self._used_sources.add(launcher.source.id)
            self._check_launcher(launcher, resources, findings)
        return findings

    def _check_launcher(self, launcher: Launcher, resources: Resources, findings: Findings) -> None:
        owner = launcher.owner
        findings.is_sure = True
        userdata = TemplateUserdata(launcher.userdata, self._given.parse)
        if userdata.is_unknown:
            why = "its userdata is not known here" if launcher.source else "it is launched from outside this template"
            findings.not_checked(userdata.position, f"{owner.id}, as {why}")
            return
        userdata.check(list(self._given.vars), findings)

        calls = launching_calls(userdata)
        why_not = _why_not_checkable(owner, resources, userdata, has_call=bool(calls))
        if why_not:
            findings.not_checked(owner.position, f"the hooks, timeouts and role of {owner.id}, as {why_not}")
            return

        findings.has_checked = True
        findings.is_sure = len(calls) == 1 and not self._unexpanded
        if not calls:
            message = (
                f"{owner.id} has a launch hook for the agent, but its userdata does not call it: unless the image "
                "was made with `install --after-cloud-init`, add `bootstrap-agent run --after-cloud-init`"
            )
            findings.warn(userdata.position, "no call", message)
        for later_call in calls[1:]:
            findings.not_checked(userdata.position_of(later_call), "this call against the template: only the first is")
        _check_version(launcher, findings)
        launch = Launch(userdata, calls[0] if calls else None, self._given, findings)
        _check_launch(launcher, resources, launch, findings)


def _why_not_checkable(owner: Resource, resources: Resources, userdata: TemplateUserdata, *, has_call: bool) -> str:
    """Return why there is no launch to compare with the rest of the template, or "" if there is one."""
    if owner.type not in (GROUP, INSTANCE):
        return "no group or instance in this template uses it"
    if has_call:
        return ""
    if userdata.mentions(f"{AGENT} run"):
        return f"the call of `{AGENT} run` is not one that can be read"
    # Where a hook waits for the agent, the image may start it without a call.
    if _has_hook_for_agent(owner, resources):
        return ""
    return f"its userdata does not call `{AGENT} run`"


def _check_version(launcher: Launcher, findings: Findings) -> None:
    """Each edit makes a new version of a launch template, and CloudFormation never moves the default one."""
    version = launcher.version
    if not version or version.is_absent or not launcher.source:
        return
    template = launcher.source.id
    if version.string == symbol(f"{template}.LatestVersionNumber"):
        return
    message = (
        f"{launcher.owner.id} launches version {version.string} of {template}, which may have older userdata than "
        f"what was checked here: write !GetAtt {template}.LatestVersionNumber"
    )
    findings.warn(version.position, "Version", message)


def _check_launch(launcher: Launcher, resources: Resources, launch: Launch, findings: Findings) -> None:
    must_answer_hook = False
    if launcher.owner.type == GROUP:
        hooks = HookCheck(launcher.owner, resources, launch, findings)
        hooks.check()
        must_answer_hook = hooks.must_answer_launch_hook

    signal = SignalCheck(launcher.owner, resources, launch, findings)
    signal.check()
    role = RoleCheck(launcher, resources, launch, findings)
    role.check(must_answer_hook=must_answer_hook, is_awaited=signal.is_awaited)


def _has_hook_for_agent(owner: Resource, resources: Resources) -> bool:
    if owner.type != GROUP:
        return False
    return any(hook.is_launch and hook.is_claimed(()) for hook in hooks_of(owner, resources))


def _unexpanded(top: Map) -> list[Position]:
    """Return where a macro, a loop or an include may bring in resources."""
    resources = section(top, "Resources")
    positions = [resources.key_positions[name] for name in resources if name.startswith("Fn::")]

    transforms = top.get("Transform", [])
    if not isinstance(transforms, list):
        transforms = [transforms]
    for transform in transforms:
        if not str(transform).startswith(_HARMLESS_TRANSFORMS):
            positions.append(top.positions["Transform"])
    return positions
