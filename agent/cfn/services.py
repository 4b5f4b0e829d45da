"""The `services` section."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from agent.cfn.action import InitAction
from agent.cfn.values import BOOLEAN, NAMES, NAMES_BY_KEY, given, key
from agent.host import process, systemd
from agent.logs import log
from agent.provision import jobs, units
from agent.provision.tools import Tools
from agent.steps.action import Context, failure

MANAGERS = ("sysvinit", "systemd")
TRIGGERS = ("files", "sources", "commands", "users", "groups")


@dataclass(frozen=True)
class Trigger:
    step: str
    var: str = ""  # for a package: where that step keeps the names that it changed
    package: str = ""

    def fired(self, context: Context) -> bool:
        if not context.has_changed(self.step):
            return False
        # A step that a power cut ended has changed something, and cannot say what.
        names = context.render(f"{{{{ vars.{self.var} }}}}", self.step)[0].splitlines() if self.var else []
        return not names or self.package in names


@dataclass(frozen=True)
class Service(InitAction):
    service: str = given()
    manager: str = given()
    triggers: Sequence[Trigger] = given()
    enabled: bool | None = key(BOOLEAN, None)
    ensureRunning: bool | None = key(BOOLEAN, None)
    files: tuple[str, ...] = key(NAMES, ())
    sources: tuple[str, ...] = key(NAMES, ())
    commands: tuple[str, ...] = key(NAMES, ())
    users: tuple[str, ...] = key(NAMES, ())
    groups: tuple[str, ...] = key(NAMES, ())
    packages: Mapping[str, tuple[str, ...]] | None = key(NAMES_BY_KEY, None)

    def change(self, context: Context) -> bool:
        # Where systemd runs and there is no script, `service` and `chkconfig` would only pass it on, if they exist.
        is_script = self.manager == "sysvinit" and (not systemd.is_running() or _script(self.service).exists())
        service = (_Script if is_script else _Unit)(context.tools, self.service)
        switched = self.enabled is not None and service.set_enabled(self.enabled)
        if self.ensureRunning is False:
            return service.stop() or switched
        if any(trigger.fired(context) for trigger in self.triggers):
            service.restart(may_reload=self.manager == "systemd")
            return True
        return bool(self.ensureRunning and service.start()) or switched


class _Unit:
    """Unlike a `service` step, this takes systemctl's word that a unit has started: templates rely on that."""

    def __init__(self, tools: Tools, name: str) -> None:
        self._tools, self._name = tools, name

    def set_enabled(self, enabled: bool) -> bool:
        return units.set_enabled(self._tools, self._name, enabled)

    def stop(self) -> bool:
        return units.stop(self._tools, self._name, block=not self._holds_us())

    def start(self) -> bool:
        if units.look(self._tools, self._name).is_up:
            return False
        self._bring_up("start")
        return True

    def restart(self, may_reload: bool) -> None:
        units.reload_systemd(self._tools)
        self._bring_up("reload-or-restart" if may_reload else "restart")

    def _bring_up(self, verb: str) -> None:
        self._refuse_deadlock()
        flags = ["--no-block"] if self._holds_us() else []
        self._tools.change("systemctl", verb, *flags, "--", self._name, hint=f"see: journalctl -u {self._name}")

    def _refuse_deadlock(self) -> None:
        if systemd.is_running() and (chain := jobs.deadlock(self._tools, units.look(self._tools, self._name).Id)):
            raise failure(
                f"{' is ordered after '.join(chain)}, which is waiting for this run, so it would never start",
                "use `bootstrap-agent run --init --detach` in the userdata",
            )

    def _holds_us(self) -> bool:
        """cfn-hup is often restarted by the cfn-init that it runs, and waits for that before it stops."""
        unit = units.look(self._tools, self._name).Id
        return any(line.endswith(f"/{unit}") for line in Path("/proc/self/cgroup").read_text().splitlines())


class _Script(_Unit):
    def set_enabled(self, enabled: bool) -> bool:
        before = self._boot_links()
        if enabled and before:
            return False
        if _has("chkconfig"):
            self._tools.change("chkconfig", self._name, "on" if enabled else "off")
        elif _has("update-rc.d"):
            self._tools.change("update-rc.d", self._name, "defaults")
            self._tools.change("update-rc.d", self._name, "enable" if enabled else "disable")
        else:
            log.warning("service_not_switched", service=self._name, why="there is no chkconfig or update-rc.d")
        return self._boot_links() != before

    def stop(self) -> bool:
        if was_running := self._is_running():
            self._tools.change(*self._argv("stop"))
        return was_running

    def start(self) -> bool:
        if was_stopped := not self._is_running():
            self._bring_up("start")
        return was_stopped

    def restart(self, may_reload: bool) -> None:
        self._bring_up("restart")

    def _bring_up(self, verb: str) -> None:
        self._refuse_deadlock()
        self._tools.change(*self._argv(verb))

    def _is_running(self) -> bool:
        return self._tools.ask(*self._argv("status")).status == 0

    def _argv(self, verb: str) -> list[str]:
        return ["service", self._name, verb] if _has("service") else [os.fspath(_script(self._name)), verb]

    def _boot_links(self) -> set[Path]:
        return {link for link in Path("/etc").glob("rc?.d/S*") if link.name[3:] == self._name}


def _script(name: str) -> Path:
    return Path("/etc/init.d", name)


def _has(program: str) -> bool:
    return bool(shutil.which(program, path=process.environment(None, {})["PATH"]))
