"""The user's systemd units. Each function that changes one tells whether it had to."""

from __future__ import annotations

import contextlib
import time
from typing import NamedTuple

from agent.errors import AgentError, Transient
from agent.provision import init_scripts, jobs
from agent.provision.tools import Tools, complaint

# systemd calls most services started as soon as they are forked.
STEADY_SECONDS = 1.0
# For this long, an init script may go on saying that its daemon is not there yet.
PID_FILE_SECONDS = 5
_UP = ("active", "reloading", "refreshing")
# systemd does not wait for a service of these types to say that it is ready.
_UNCONFIRMED_TYPES = ("simple", "exec", "idle", "forking")
# `systemctl is-enabled` prints one of these for a unit that `enable`, or `disable`, may change.
_CAN_BE_ENABLED = ("disabled", "enabled-runtime", "linked", "indirect")
_CAN_BE_DISABLED = ("enabled", "indirect")
_STARTED_BY = ("WantedBy", "RequiredBy", "BoundBy", "UpheldBy", "TriggeredBy")
_NEVER = ("", "0")  # A timestamp is one of these if the event has not happened.


class Unit(NamedTuple):
    """The fields are systemd's own properties."""

    Id: str = ""
    LoadState: str = ""
    ActiveState: str = ""
    SubState: str = ""
    Type: str = ""
    Result: str = ""
    Job: str = ""
    ConditionResult: str = ""
    ConditionTimestampMonotonic: str = ""
    ActiveEnterTimestampMonotonic: str = ""
    ExecMainExitTimestampMonotonic: str = ""
    ExecMainStatus: str = ""
    RemainAfterExit: str = ""
    SourcePath: str = ""
    Names: str = ""
    MainPID: str = ""
    User: str = ""
    FragmentPath: str = ""
    DropInPaths: str = ""
    EnvironmentFiles: str = ""
    ConsistsOf: str = ""
    RefuseManualStart: str = ""
    RefuseManualStop: str = ""

    @property
    def exists(self) -> bool:
        return self.LoadState != "not-found"

    @property
    def is_up(self) -> bool:
        return self.ActiveState in _UP

    @property
    def seconds_up(self) -> float:
        return time.monotonic() - int(self.ActiveEnterTimestampMonotonic) / 1e6

    @property
    def is_init_script(self) -> bool:
        return "/init.d/" in self.SourcePath

    @property
    def ends_by_itself(self) -> bool:
        return self.Type == "oneshot" and self.RemainAfterExit != "yes"

    @property
    def is_restartable(self) -> bool:
        """Tell whether it is a daemon that may be restarted unasked. A oneshot would do its work a second time."""
        refuses = "yes" in (self.RefuseManualStart, self.RefuseManualStop)
        return self.Id.endswith(".service") and self.Type != "oneshot" and not refuses

    @property
    def has_done_its_work(self) -> bool:
        has_run = self.ExecMainExitTimestampMonotonic not in _NEVER
        has_succeeded = self.ActiveState == "inactive" and self.Result == "success"
        return self.ends_by_itself and has_run and has_succeeded

    @property
    def has_unmet_condition(self) -> bool:
        return self.ConditionResult == "no" and self.ConditionTimestampMonotonic not in _NEVER


def read_unit(tools: Tools, name: str) -> Unit:
    return Unit(**jobs.properties(tools, [name], Unit._fields)[0])


def reload_systemd(tools: Tools) -> None:
    """A reload writes nothing that a power cut could lose, so it runs as a command that changes nothing does."""
    reloaded = tools.ask("systemctl", "daemon-reload")
    if reloaded.status != 0:
        message = complaint("systemctl", reloaded.status, reloaded.stderr, ".")
        raise AgentError("step_failed", message, "this step needs root, on a host that systemd runs")


def set_enabled(tools: Tools, name: str, enabled: bool) -> bool:
    """A unit with no [Install] section is neither enabled nor disabled, and is left so."""
    unit = _usable(tools, name) if enabled else read_unit(tools, name)
    name = unit.Id  # An alias cannot be enabled.

    before = _enablement(tools, name)
    changeable = _CAN_BE_ENABLED if enabled else _CAN_BE_DISABLED
    if before not in changeable:
        return False

    tools.change("systemctl", "enable" if enabled else "disable", "--", name)
    if before == "indirect":
        return _enablement(tools, name) != before
    return True


def is_lost_at_reboot(tools: Tools, name: str) -> bool:
    """Tell whether the unit has no [Install] section, and no other unit, socket or timer would start it either."""
    unit = read_unit(tools, name)
    if unit.ends_by_itself or _enablement(tools, unit.Id) != "static":
        return False
    starters = jobs.properties(tools, [unit.Id], _STARTED_BY)[0]
    return not any(starters.get(relation) for relation in _STARTED_BY)


def _enablement(tools: Tools, name: str) -> str:
    return tools.ask("systemctl", "is-enabled", "--", name).stdout.strip()


def start(tools: Tools, name: str, *, block: bool = True) -> bool:
    unit = _usable(tools, name)
    if unit.is_up and not unit.Job:
        if _daemon_is_gone(tools, unit):
            # To systemd, a start would be nothing to do.
            _bring_up(tools, "restart", unit, block)
            return True
        if block:
            # Its package may have started it a moment ago.
            _see_it_stay_up(tools, unit.Id)
        return False

    if unit.has_done_its_work and not unit.Job:
        return False
    if not block and _has_start_job(tools, unit):
        return False
    _bring_up(tools, "start", unit, block)
    return True


def _has_start_job(tools: Tools, unit: Unit) -> bool:
    job = jobs.queued(tools).get(unit.Id)
    return job is not None and job.type in ("start", "restart")


def restart(tools: Tools, name: str, *, block: bool = True, reload: bool = False) -> None:
    """A unit that is stopped is started. With `reload`, one that can reload does that instead."""
    verb = "reload-or-restart" if reload else "restart"
    _bring_up(tools, verb, _usable(tools, name), block)


def stop(tools: Tools, name: str, *, block: bool = True) -> bool:
    unit = read_unit(tools, name)
    # A unit that is down may have a queued start, which must be called off.
    if unit.ActiveState in ("inactive", "failed") and not unit.Job:
        return False
    tools.show_progress(f"waiting for {unit.Id} to stop")
    tools.change(*_job_command("stop", unit, block))
    return True


def _job_command(verb: str, unit: Unit, block: bool) -> list[str]:
    if block:
        return ["systemctl", verb, "--", unit.Id]
    return ["systemctl", verb, "--no-block", "--", unit.Id]


def _usable(tools: Tools, name: str) -> Unit:
    """Return the unit, or raise AgentError if systemd could not start it."""
    unit = read_unit(tools, name)
    if unit.LoadState == "loaded" or (unit.is_up and unit.exists):
        return unit

    if not unit.exists:
        problem = "does not exist"
        hint = "install its package or write its unit file in an earlier step"
    elif unit.LoadState == "masked":
        problem = "is masked"
        hint = f"if that is not meant, add a step before this one: run: systemctl unmask {unit.Id}"
    else:
        problem = "has a unit file that systemd cannot use"
        hint = f"see: systemd-analyze verify {unit.Id}"
    raise AgentError("step_failed", f"{unit.Id} {problem}", hint)


def _bring_up(tools: Tools, verb: str, unit: Unit, block: bool) -> None:
    if block:
        _refuse_deadlock(tools, unit)
    if unit.ActiveState == "failed":
        # Otherwise its start limit may refuse this attempt too.
        tools.attempt("systemctl", "reset-failed", "--", unit.Id)

    tools.show_progress(f"waiting for {unit.Id} to start")
    status, output = tools.attempt(*_job_command(verb, unit, block))
    if status != 0:
        cause = complaint("systemctl", status, output, "[Ff]ailed")
        raise _failure(tools, unit.Id, f"did not start: {cause}")
    if block:
        _see_it_stay_up(tools, unit.Id)


def _refuse_deadlock(tools: Tools, unit: Unit) -> None:
    if chain := jobs.deadlock(tools, unit.Id):
        raise AgentError(
            "step_failed",
            f"{' is ordered after '.join(chain)}, which is waiting for this run, so it would never start",
            "use `bootstrap-agent run --detach` in the userdata, or give this step block: false to only queue it",
        )


def _see_it_stay_up(tools: Tools, name: str) -> None:
    unit = read_unit(tools, name)
    if not unit.is_up and unit.has_unmet_condition:
        raise _failure(tools, name, "was not started, as a condition in its unit file is not met")
    if unit.ends_by_itself:
        return  # systemctl has waited for it.

    first_start = unit.ActiveEnterTimestampMonotonic
    if unit.is_up and unit.Type in _UNCONFIRMED_TYPES and unit.seconds_up < STEADY_SECONDS:
        tools.deadline.sleep(min(STEADY_SECONDS, STEADY_SECONDS - unit.seconds_up))
        unit = read_unit(tools, name)

    if not unit.is_up:
        cause = f"{unit.Result}, status {unit.ExecMainStatus}"
    elif unit.ActiveEnterTimestampMonotonic != first_start:
        cause = "systemd has had to start it again"
    elif _daemon_is_gone(tools, unit):
        cause = f"{unit.SourcePath} status: it is not running"
    else:
        return
    raise _failure(tools, name, f"ended right after it started ({cause})")


def _daemon_is_gone(tools: Tools, unit: Unit) -> bool:
    """An init script with no process left may have had none to start, or have put it elsewhere, as `su` does."""
    if not (unit.is_init_script and unit.SubState == "exited"):
        return False

    def require_daemon() -> None:
        if init_scripts.says_it_is_dead(tools, unit.SourcePath):
            raise Transient("step_failed", f"{unit.SourcePath} status says that it is not running")

    seconds = max(PID_FILE_SECONDS - unit.seconds_up, STEADY_SECONDS)
    try:
        tools.patiently(require_daemon, seconds, longest=1)
    except Transient:
        return True
    return False


def _failure(tools: Tools, name: str, problem: str) -> AgentError:
    """The journal goes to the step's log, not into the reason, which anyone on the host may read."""
    with contextlib.suppress(AgentError):
        tools.ask("journalctl", "--sync")
        tail = tools.ask("journalctl", f"--unit={name}", "--boot", "--lines=20", "--output=cat", "--no-pager")
        tools.output(tail.stdout.encode())
    return AgentError("step_failed", f"{name} {problem}", f"the step's log ends with its journal: journalctl -u {name}")
