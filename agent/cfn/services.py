"""Enables, starts, stops and restarts an entry of the `services` section."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from agent.cfn.action import InitAction, has_program
from agent.cfn.values import BOOLEAN, NAMES, NAMES_BY_KEY, derived, key
from agent.host import systemd
from agent.logs import log
from agent.provision import jobs, units
from agent.provision.tools import Tools
from agent.steps.action import Context, failure

MANAGERS = ("sysvinit", "systemd")
TRIGGERS = ("files", "sources", "commands", "users", "groups")


@dataclass(frozen=True)
class Trigger:
    """A step that restarts a service if it changes something. For a package, that package must be what changed."""

    step: str
    var: str = ""  # A step that installs packages keeps the names of those that it changed in this var.
    package: str = ""

    def has_fired(self, context: Context) -> bool:
        if not context.has_changed(self.step):
            return False
        if not self.var:
            return True

        text, _ = context.render("{{ vars." + self.var + " }}", self.step)
        changed_packages = text.splitlines()
        # A step that a power cut ended has changed something, and cannot say what.
        if not changed_packages:
            return True
        return self.package in changed_packages


@dataclass(frozen=True)
class Service(InitAction):
    service: str = derived()
    manager: str = derived()
    triggers: Sequence[Trigger] = derived()
    enabled: bool | None = key(BOOLEAN, None)
    ensureRunning: bool | None = key(BOOLEAN, None)
    files: tuple[str, ...] = key(NAMES, ())
    sources: tuple[str, ...] = key(NAMES, ())
    commands: tuple[str, ...] = key(NAMES, ())
    users: tuple[str, ...] = key(NAMES, ())
    groups: tuple[str, ...] = key(NAMES, ())
    packages: Mapping[str, tuple[str, ...]] | None = key(NAMES_BY_KEY, None)

    def change(self, context: Context) -> bool:
        service = self._unit_or_script(context.tools)

        was_switched = False
        if self.enabled is not None:
            was_switched = service.set_enabled(self.enabled)

        if self.ensureRunning is False:
            was_stopped = service.stop()
            return was_stopped or was_switched
        if any(trigger.has_fired(context) for trigger in self.triggers):
            service.restart(may_reload=self.manager == "systemd")
            return True
        if self.ensureRunning:
            was_started = service.start()
            return was_started or was_switched
        return was_switched

    def _unit_or_script(self, tools: Tools) -> _Unit:
        if self.manager != "sysvinit":
            return _Unit(tools, self.service)
        # Where systemd runs and there is no script, `service` and `chkconfig` would only pass it on, if they exist.
        if systemd.is_running() and not _script_path(self.service).exists():
            return _Unit(tools, self.service)
        return _Script(tools, self.service)


class _Unit:
    """Unlike a `service` step, this takes systemctl's word that a unit has started: templates rely on that.

    `set_enabled`, `stop` and `start` each tell whether they changed anything.
    """

    def __init__(self, tools: Tools, name: str) -> None:
        self._tools = tools
        self._name = name

    def set_enabled(self, enabled: bool) -> bool:
        return units.set_enabled(self._tools, self._name, enabled)

    def stop(self) -> bool:
        return units.stop(self._tools, self._name, block=not self._contains_this_process())

    def start(self) -> bool:
        if units.read_unit(self._tools, self._name).is_up:
            return False
        self._bring_up("start")
        return True

    def restart(self, may_reload: bool) -> None:
        units.reload_systemd(self._tools)
        self._bring_up("reload-or-restart" if may_reload else "restart")

    def _bring_up(self, verb: str) -> None:
        self._refuse_deadlock()
        flags = ["--no-block"] if self._contains_this_process() else []
        self._tools.change("systemctl", verb, *flags, "--", self._name, hint=f"see: journalctl -u {self._name}")

    def _refuse_deadlock(self) -> None:
        if not systemd.is_running():
            return

        chain = jobs.deadlock(self._tools, self._full_name())
        if chain:
            raise failure(
                f"{' is ordered after '.join(chain)}, which is waiting for this run, so it would never start",
                "use `bootstrap-agent run --init --detach` in the userdata",
            )

    def _contains_this_process(self) -> bool:
        """cfn-hup is often restarted by the cfn-init that it runs, and waits for that before it stops."""
        suffix = f"/{self._full_name()}"
        cgroups = Path("/proc/self/cgroup").read_text().splitlines()
        return any(cgroup.endswith(suffix) for cgroup in cgroups)

    def _full_name(self) -> str:
        return units.read_unit(self._tools, self._name).Id


class _Script(_Unit):
    """A service that is driven by its script in /etc/init.d."""

    def set_enabled(self, enabled: bool) -> bool:
        links_before = self._boot_links()
        if enabled and links_before:
            return False

        if has_program("chkconfig"):
            self._tools.change("chkconfig", self._name, "on" if enabled else "off")
        elif has_program("update-rc.d"):
            self._tools.change("update-rc.d", self._name, "defaults")
            self._tools.change("update-rc.d", self._name, "enable" if enabled else "disable")
        else:
            log.warning("service_not_switched", service=self._name, why="there is no chkconfig or update-rc.d")
        return self._boot_links() != links_before

    def stop(self) -> bool:
        if not self._is_running():
            return False
        self._tools.change(*self._argv("stop"))
        return True

    def start(self) -> bool:
        if self._is_running():
            return False
        self._bring_up("start")
        return True

    def restart(self, may_reload: bool) -> None:
        self._bring_up("restart")

    def _bring_up(self, verb: str) -> None:
        self._refuse_deadlock()
        self._tools.change(*self._argv(verb))

    def _is_running(self) -> bool:
        return self._tools.ask(*self._argv("status")).status == 0

    def _argv(self, verb: str) -> list[str]:
        if has_program("service"):
            return ["service", self._name, verb]
        return [str(_script_path(self._name)), verb]

    def _boot_links(self) -> set[Path]:
        """Return the links that start it at boot. Each is named S, two digits, and then the service's name."""
        links = Path("/etc").glob("rc?.d/S*")
        return {link for link in links if link.name[len("S00") :] == self._name}


def _script_path(name: str) -> Path:
    return Path("/etc/init.d", name)
