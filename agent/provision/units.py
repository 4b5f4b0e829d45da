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
# How long an init script may go on saying that its daemon is not there yet.
PID_FILE_SECONDS = 5
_UP = ("active", "reloading", "refreshing")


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
        """Whether it is a daemon that may be restarted unasked. A oneshot would do its work a second time."""
        refuses = "yes" in (self.RefuseManualStart, self.RefuseManualStop)
        return self.Id.endswith(".service") and self.Type != "oneshot" and not refuses

    @property
    def has_done_its_work(self) -> bool:
        ran = self.ExecMainExitTimestampMonotonic not in ("", "0")
        return self.ends_by_itself and ran and (self.ActiveState, self.Result) == ("inactive", "success")


def look(tools: Tools, name: str) -> Unit:
    return Unit(**jobs.properties(tools, [name], Unit._fields)[0])


def reload_systemd(tools: Tools) -> None:
    """It writes nothing that a power cut could lose, so it runs as a look does."""
    if (reloaded := tools.ask("systemctl", "daemon-reload")).status != 0:
        message = complaint("systemctl", reloaded.status, reloaded.stderr, ".")
        raise AgentError("step_failed", message, "this step needs root, on a host that systemd runs")


def set_enabled(tools: Tools, name: str, enabled: bool) -> bool:
    """A unit with no [Install] section is neither, and is left so."""
    name = (_usable(tools, name) if enabled else look(tools, name)).Id  # an alias cannot be enabled

    def state() -> str:
        return tools.ask("systemctl", "is-enabled", "--", name).stdout.strip()

    before = state()
    if before not in (("disabled", "enabled-runtime", "linked", "indirect") if enabled else ("enabled", "indirect")):
        return False
    tools.change("systemctl", "enable" if enabled else "disable", "--", name)
    return before != "indirect" or state() != before


def start(tools: Tools, name: str, *, block: bool = True) -> bool:
    unit = _usable(tools, name)
    if unit.is_up and not unit.Job:
        if _daemon_is_gone(tools, unit):
            _bring_up(tools, "restart", unit, block)  # to systemd, a start would be nothing to do
            return True
        if block:
            _see_it_stay_up(tools, unit.Id)  # its package may have started it a moment ago
        return False
    if unit.has_done_its_work and not unit.Job:
        return False
    if not block and jobs.queued(tools).get(unit.Id, jobs.Job("", "")).type in ("start", "restart"):
        return False
    _bring_up(tools, "start", unit, block)
    return True


def restart(tools: Tools, name: str, *, block: bool = True, reload: bool = False) -> None:
    """Starts one that is stopped. With `reload`, one that can reload does that instead."""
    _bring_up(tools, "reload-or-restart" if reload else "restart", _usable(tools, name), block)


def stop(tools: Tools, name: str, *, block: bool = True) -> bool:
    unit = look(tools, name)
    if unit.ActiveState in ("inactive", "failed") and not unit.Job:  # a queued start must be called off
        return False
    tools.show_progress(f"waiting for {unit.Id} to stop")
    tools.change("systemctl", "stop", *([] if block else ["--no-block"]), "--", unit.Id)
    return True


def _usable(tools: Tools, name: str) -> Unit:
    unit = look(tools, name)
    if unit.LoadState == "loaded" or (unit.is_up and unit.exists):
        return unit
    problem, hint = {
        "not-found": ("does not exist", "install its package or write its unit file in an earlier step"),
        "masked": ("is masked", f"if that is not meant, add a step before this one: run: systemctl unmask {unit.Id}"),
    }.get(unit.LoadState, ("has a unit file that systemd cannot use", f"see: systemd-analyze verify {unit.Id}"))
    raise AgentError("step_failed", f"{unit.Id} {problem}", hint)


def _bring_up(tools: Tools, verb: str, unit: Unit, block: bool) -> None:
    if block and (chain := jobs.deadlock(tools, unit.Id)):
        raise AgentError(
            "step_failed",
            f"{' is ordered after '.join(chain)}, which is waiting for this run, so it would never start",
            "use `bootstrap-agent run --detach` in the userdata, or give this step block: false to only queue it",
        )
    if unit.ActiveState == "failed":  # or its start limit may refuse this attempt too
        tools.attempt("systemctl", "reset-failed", "--", unit.Id)
    tools.show_progress(f"waiting for {unit.Id} to start")
    status, said = tools.attempt("systemctl", verb, *([] if block else ["--no-block"]), "--", unit.Id)
    if status != 0:
        raise _failure(tools, unit.Id, f"did not start: {complaint('systemctl', status, said, '[Ff]ailed')}")
    if block:
        _see_it_stay_up(tools, unit.Id)


def _see_it_stay_up(tools: Tools, name: str) -> None:
    first = unit = look(tools, name)
    if not unit.is_up and unit.ConditionResult == "no" and unit.ConditionTimestampMonotonic not in ("", "0"):
        raise _failure(tools, name, "was not started, as a condition in its unit file is not met")
    if unit.ends_by_itself:  # systemctl has waited for it
        return
    if unit.is_up and unit.Type in ("simple", "exec", "idle", "forking") and unit.seconds_up < STEADY_SECONDS:
        tools.deadline.sleep(min(STEADY_SECONDS, STEADY_SECONDS - unit.seconds_up))
        unit = look(tools, name)
    if not unit.is_up or unit.ActiveEnterTimestampMonotonic != first.ActiveEnterTimestampMonotonic:
        how = "systemd has had to start it again" if unit.is_up else f"{unit.Result}, status {unit.ExecMainStatus}"
        raise _failure(tools, name, f"ended right after it started ({how})")
    if _daemon_is_gone(tools, unit):
        raise _failure(tools, name, f"ended right after it started ({unit.SourcePath} status: it is not running)")


def _daemon_is_gone(tools: Tools, unit: Unit) -> bool:
    """An init script with no process left may have had none to start, or have put it elsewhere, as `su` does."""
    if not (unit.is_init_script and unit.SubState == "exited"):
        return False

    def ask() -> None:
        if init_scripts.says_it_is_dead(tools, unit.SourcePath):
            raise Transient("step_failed", f"{unit.SourcePath} status says that it is not running")

    try:
        tools.patiently(ask, max(PID_FILE_SECONDS - unit.seconds_up, STEADY_SECONDS), longest=1)
    except Transient:
        return True
    return False


def _failure(tools: Tools, name: str, what: str) -> AgentError:
    """The journal goes to the step's log, not into the reason, which anyone on the host may read."""
    with contextlib.suppress(AgentError):
        tools.ask("journalctl", "--sync")
        tail = tools.ask("journalctl", f"--unit={name}", "--boot", "--lines=20", "--output=cat", "--no-pager")
        tools.output(tail.stdout.encode())
    return AgentError("step_failed", f"{name} {what}", f"the step's log ends with its journal: journalctl -u {name}")
