"""Which units are essential to this host, and what their states mean for the launch. These functions do no I/O."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from agent.host.units_state import UnitState, unit_name
from agent.userdata.cloud_config import CloudConfig, as_list
from agent.userdata.parts import BOOTHOOK, SCRIPT_MODULES, TEMPLATE, UserdataPart

# systemd calls most services started as soon as they are forked, and one that cannot join its cluster ends soon after.
STEADY_SECONDS = 10
CODEDEPLOY_AGENT = "codedeploy-agent.service"
_NEVER_JUDGED = ("bootstrap-agent", "cloud-init", "cloud-config", "cloud-final")  # These have judges of their own.
_STARTING_VERBS = ("start", "restart", "enable", "reenable", "reload", "reload-or-restart", "try-restart", "on")
_STOPPING_VERBS = ("stop", "disable", "mask", "off")
_SYSTEMCTL = re.compile(r"\bsystemctl[ \t]+([^;&|#<>()\n]*)")
_INIT_SCRIPT = re.compile(r"(?:\b(?:service|chkconfig)[ \t]+|/init\.d/)([\w@.-]+)[ \t]+([\w-]+)")
_PATH = re.compile(r"(?<![\w.$}/-])/(?:etc|lib|usr|opt|run|var|srv|home)/[\w@./+-]*[\w@+-]")


class Intent(NamedTuple):
    """What the userdata's text shows that it does with units."""

    started: Collection[str] = ()
    stopped: Collection[str] = ()
    paths: Collection[str] = ()  # The files and folders that it names.
    has_node_config: bool = False


class UnitProblem(NamedTuple):
    unit: UnitState
    message: str
    is_failure: bool = False


def intent_of(parts: Sequence[UserdataPart], config: CloudConfig) -> Intent:
    files = [entry for entry in as_list(config.get("write_files")) if isinstance(entry, dict)]
    commands = "\n".join(_commands(parts, config))
    # A `runcmd` is often no more than a call of a script from `write_files`.
    called = [str(entry.get("content", "")) for entry in files if str(entry.get("path")) in commands]
    text = re.sub(r"(?m)^[ \t]*#.*", "", "\n".join([commands, *called])).replace("\\\n", " ")
    last_verbs = dict(_unit_verbs(text))
    return Intent(
        started={unit for unit, verb in last_verbs.items() if verb in _STARTING_VERBS},
        stopped={unit for unit, verb in last_verbs.items() if verb in _STOPPING_VERBS},
        paths={*_PATH.findall(text), *(str(entry.get("path")) for entry in files)},
        has_node_config=any(part.is_node_config for part in parts),
    )


def essential_units(units: Sequence[UnitState], intent: Intent) -> set[str]:
    """Those that are enabled, and that the userdata starts or configures; and what one of them cannot start without."""
    by_name = {unit.Id: unit for unit in units}
    essential = {unit.Id for unit in units if unit.is_enabled and _is_set_to_work(unit, intent)}
    unexplored = list(essential)
    while unexplored:
        unit = by_name[unexplored.pop()]
        if unit.is_up:
            continue
        for name in f"{unit.Requires} {unit.BindsTo}".split():
            if name in by_name and name not in essential:
                essential.add(name)
                unexplored.append(name)
    return essential


def is_unsettled(unit: UnitState, seconds_watched: float) -> bool:
    """Whether it is too early to say how the unit's start went."""
    if unit.is_restarting:  # It may yet run into its start limit. Otherwise it would be watched for ever.
        return seconds_watched < STEADY_SECONDS
    return unit.is_starting or is_newly_up(unit)


def is_newly_up(unit: UnitState) -> bool:
    is_daemon = unit.Id.endswith(".service") and unit.SubState == "running"
    return is_daemon and unit.seconds_up < STEADY_SECONDS


def judge_units(
    units: Sequence[UnitState], essential: Collection[str], *, ignored: Collection[str], is_codedeploy_declared: bool
) -> Iterator[UnitProblem]:
    ignored_units = set(map(unit_name, ignored))
    has_codedeploy_agent = any(unit.Id == CODEDEPLOY_AGENT and unit.is_up for unit in units)
    is_code_to_come = is_codedeploy_declared or has_codedeploy_agent
    for unit in units:
        if unit.Id.startswith(_NEVER_JUDGED):
            continue
        is_essential = unit.Id in essential and ignored_units.isdisjoint([unit.Id, *unit.Names.split()])
        if unit.has_failed:
            message = f"{unit.Id} has failed: {unit.how_it_ended}"
            yield UnitProblem(unit, message, is_failure=is_essential and not is_code_to_come)
        elif unit.is_restarting:
            yield UnitProblem(unit, f"{unit.Id} has ended, and systemd keeps starting it again")
        elif is_essential and unit.is_starting:
            yield UnitProblem(unit, f"{unit.Id} is still starting; to wait for it, add --ready {unit.Id}")
        elif is_essential and unit.is_enabled and unit.was_never_started:
            yield UnitProblem(unit, f"{unit.Id} is enabled, but has not been started")


def _commands(parts: Sequence[UserdataPart], config: CloudConfig) -> Iterator[str]:
    """In the order in which cloud-init runs them."""
    yield from (part.text for part in parts if part.type == BOOTHOOK)
    yield from _items(config.get("bootcmd"))
    for part in parts:
        is_templated_script = part.type == TEMPLATE and "#cloud-config" not in part.text
        if part.type in SCRIPT_MODULES or is_templated_script:
            yield part.text
    yield from _items(config.get("runcmd"))


def _items(commands: object) -> Iterator[str]:
    for command in as_list(commands):
        yield " ".join(map(str, command)) if isinstance(command, list) else str(command)


def _unit_verbs(text: str) -> Iterator[tuple[str, str]]:
    for line in text.splitlines():
        for name, verb in _INIT_SCRIPT.findall(line):
            if verb in (*_STARTING_VERBS, *_STOPPING_VERBS):
                yield unit_name(name), verb
        for arguments in _SYSTEMCTL.findall(line):
            words = [word.strip("\"'") for word in arguments.split() if not word.startswith("-")]
            if words and words[0] in (*_STARTING_VERBS, *_STOPPING_VERBS):
                yield from ((unit_name(name.rpartition("/")[2]), words[0]) for name in words[1:])


def _is_set_to_work(unit: UnitState, intent: Intent) -> bool:
    names = {unit.Id, *unit.Names.split()}
    if not names.isdisjoint(intent.stopped):
        return False
    if not names.isdisjoint(intent.started):
        return True
    if intent.has_node_config and unit.Id.startswith("nodeadm-"):
        return True
    return any(_configures(path, unit) for path in intent.paths)


def _configures(path: str, unit: UnitState) -> bool:
    own_files = {unit.FragmentPath, *unit.DropInPaths.split(), *unit.EnvironmentFiles.split()}
    if path in own_files:
        return path != "/etc/environment"  # Many units read that one, and it is written for none of them.
    name = re.escape(re.split(r"[@.]", unit.Id)[0])
    is_named_for_it = re.fullmatch(rf"/etc/(default/|sysconfig/)?{name}([./].*)?", path)
    return unit.Id.endswith(".service") and bool(is_named_for_it)
