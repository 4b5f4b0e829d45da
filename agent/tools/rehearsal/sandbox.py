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


class Sandbox:
    """Inside a `with` block. On the way out its processes are ended and its root is removed."""

    def __init__(self, endpoints: Mapping[str, str], *, execute: bool) -> None:
        _adopt_orphans()
        self._inherited = _descendants(set())  # from a shell that became us by exec: not ours to end
        self._directory = tempfile.TemporaryDirectory(prefix="bootstrap-agent-rehearsal-")
        self.layout = Layout(self._directory.name)
        self.machine, self.executes = RehearsedMachine(self.layout), execute
        self.layout.root.chmod(0o711)  # a step that runs as another user reads its script from here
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
        """In a session of its own, with no terminal, as userdata is."""
        with open(self.console, "ab", opener=_private) as console, tempfile.TemporaryFile() as given:
            given.write(stdin)
            given.seek(0)
            child = subprocess.Popen(
                self.machine.argv(*arguments),
                env=self._environment,
                stdin=given,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )
        self._children.append(child)
        return child

    def reap(self) -> None:
        """Do as init would: a step may wait for a daemon's pid to go."""
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                child = next((c for c in self._children if c.pid == ended.si_pid and c.returncode is None), None)
                if child:
                    child.wait()
                else:
                    os.waitpid(ended.si_pid, 0)

    def is_running(self) -> bool:
        return bool(self._processes())

    def freeze(self) -> None:
        frozen: set[ProcessId] = set()
        while running := self._processes() - frozen:
            _signal(running, signal.SIGSTOP)
            frozen |= running

    def thaw(self) -> None:
        _signal(self._processes(), signal.SIGCONT)

    def power_off(self) -> None:
        """All are frozen before any is killed, or the guard would see its runner die and report that."""
        patience = time.monotonic() + 5
        self.freeze()
        while (left := self._processes()) and time.monotonic() < patience:
            _signal(left, signal.SIGKILL)
            time.sleep(0.01)
        self.survivors = sorted(process.pid for process in left)
        self.reap()
        shutil.rmtree(self.layout.root / "run", ignore_errors=True)
        self.machine = RehearsedMachine(self.layout)  # the next boot has another id

    def _processes(self) -> set[ProcessId]:
        return _descendants(self._inherited)


def _without_aws(variables: Mapping[str, str]) -> dict[str, str]:
    """So that the AWS CLI in a step finds neither the user's keys nor their profiles."""
    kept = {name: value for name, value in variables.items() if not name.startswith(("AWS_", "NOTIFY_SOCKET"))}
    direct = variables.get("no_proxy") or variables.get("NO_PROXY") or ""
    direct = direct if direct == "*" else f"{_LOOPBACK},{direct}".rstrip(",")
    files = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull)
    return {**kept, **files, "no_proxy": direct, "NO_PROXY": direct}


def _adopt_orphans() -> None:
    """A daemon then stays our descendant, whatever it does to its session and its environment."""
    if sys.platform != "linux" or ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise AgentError("os_error", "rehearse needs Linux", "run it in a container or a virtual machine")


def _descendants(but_for: set[ProcessId]) -> set[ProcessId]:
    children: dict[int, list[int]] = {}
    for pid, stat in all_processes().items():
        children.setdefault(stat.parent, []).append(pid)
    family = [os.getpid()]
    for pid in family:
        family += [child for child in children.pop(pid, []) if ProcessId.of(child) not in but_for]
    return {process for process in map(ProcessId.of, family[1:]) if process.alive()}


def _signal(processes: set[ProcessId], number: int) -> None:
    for process in processes:
        with contextlib.suppress(PermissionError):  # a step went through sudo
            process.signal(number)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
