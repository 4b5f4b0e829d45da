"""The pretended instance: a temporary root, and every process that is started under it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping

from agent.errors import AgentError
from agent.host.identity import ProcessId, all_processes
from agent.host.layout import ROOT_VARIABLE, Layout
from agent.tools.rehearsal.parts import RehearsedMachine

_PR_SET_CHILD_SUBREAPER = 36
_LOOPBACK = "127.0.0.1,localhost,::1"
_KILL_SECONDS = 5
_POLL_SECONDS = 0.01


class Sandbox:
    """At the end of its `with` block, its processes are ended and its root is removed."""

    def __init__(self, endpoints: Mapping[str, str], *, execute: bool) -> None:
        _adopt_orphans()
        # A shell that became this process by exec may have left it children, which are not ours to end.
        self._inherited = _descendants(excluded=set())
        self._directory = tempfile.TemporaryDirectory(prefix="bootstrap-agent-rehearsal-")
        self.layout = Layout(self._directory.name)
        self.machine = RehearsedMachine(self.layout)
        self.executes = execute
        # A step that runs as another user reads its script from here.
        self.layout.root.chmod(0o711)
        self.console = self.layout.root / "console"
        self.survivors: list[int] = []
        self._children: list[subprocess.Popen[bytes]] = []
        self._environment = {
            **_without_aws(os.environ),
            **endpoints,
            ROOT_VARIABLE: str(self.layout.root),
        }

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        self.power_off()
        self._directory.cleanup()

    def start(self, *arguments: str, stdin: bytes = b"") -> subprocess.Popen[bytes]:
        """Start the agent in a session of its own, with no terminal, as userdata is started."""
        with open(self.console, "ab", opener=_open_privately) as console, tempfile.TemporaryFile() as stdin_file:
            stdin_file.write(stdin)
            stdin_file.seek(0)
            child = subprocess.Popen(
                self.machine.argv(*arguments),
                env=self._environment,
                stdin=stdin_file,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )
        self._children.append(child)
        return child

    def reap(self) -> None:
        """Collect the processes that have ended, as init would: a step may wait for a daemon's pid to go."""
        while pid := _ended_child():
            self._collect(pid)

    def _collect(self, pid: int) -> None:
        for child in self._children:
            if child.pid == pid and child.returncode is None:
                # Its Popen must collect it, or the exit code would be lost.
                child.wait()
                return
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)

    def is_running(self) -> bool:
        return bool(self._processes())

    def freeze(self) -> None:
        # A process may fork before it is stopped, so this goes on until no new one appears.
        frozen: set[ProcessId] = set()
        while running := self._processes() - frozen:
            _signal(running, signal.SIGSTOP)
            frozen |= running

    def thaw(self) -> None:
        _signal(self._processes(), signal.SIGCONT)

    def power_off(self) -> None:
        give_up_at = time.monotonic() + _KILL_SECONDS
        # All are frozen before any is killed, or the guard would see its runner die and report that.
        self.freeze()
        alive = self._processes()
        while alive and time.monotonic() < give_up_at:
            _signal(alive, signal.SIGKILL)
            time.sleep(_POLL_SECONDS)
            alive = self._processes()
        self.survivors = sorted(process.pid for process in alive)
        self.reap()

        shutil.rmtree(self.layout.root / "run", ignore_errors=True)
        # The next boot has another id.
        self.machine = RehearsedMachine(self.layout)

    def _processes(self) -> set[ProcessId]:
        return _descendants(self._inherited)


def _without_aws(variables: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which the AWS CLI in a step finds neither the user's keys nor their profiles."""
    environment = {name: value for name, value in variables.items() if not name.startswith(("AWS_", "NOTIFY_SOCKET"))}
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        environment[name] = os.devnull

    # The simulated AWS must not be reached through a proxy.
    no_proxy = variables.get("no_proxy") or variables.get("NO_PROXY") or ""
    if no_proxy != "*":
        no_proxy = f"{_LOOPBACK},{no_proxy}".rstrip(",")
    environment["no_proxy"] = no_proxy
    environment["NO_PROXY"] = no_proxy
    return environment


def _adopt_orphans() -> None:
    """Keep a daemon as our descendant, whatever it does to its session and its environment."""
    if sys.platform == "linux":
        enable = ctypes.c_ulong(1)
        unused = ctypes.c_ulong(0)
        status = ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, enable, unused, unused, unused)
        if status == 0:
            return
    raise AgentError("os_error", "rehearse needs Linux", "run it in a container or a virtual machine")


def _ended_child() -> int | None:
    """Return the pid of a child that has ended, without collecting it."""
    try:
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return None
    return ended.si_pid if ended else None


def _descendants(excluded: set[ProcessId]) -> set[ProcessId]:
    """Return this process's live descendants, but for the excluded ones and theirs."""
    children: dict[int, list[int]] = {}
    for pid, stat in all_processes().items():
        children.setdefault(stat.parent, []).append(pid)

    descendants = set()
    parents = [os.getpid()]
    while parents:
        for pid in children.pop(parents.pop(), []):
            process = ProcessId.of(pid)
            if process not in excluded:
                descendants.add(process)
                parents.append(pid)
    return {process for process in descendants if process.alive()}


def _signal(processes: set[ProcessId], number: int) -> None:
    for process in processes:
        # A step that went through sudo is no longer ours to signal.
        with contextlib.suppress(PermissionError):
            process.signal(number)


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
