"""The machine, as the core sees it: its clock, its boot, its processes and its power. One is chosen at start-up."""

from __future__ import annotations

import contextlib
import math
import os
import select
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Callable, NamedTuple, NoReturn

from agent.deadline import Clock, Deadline
from agent.errors import AgentError
from agent.host import files, process, shutdown, systemd
from agent.host.cloud_init import CloudInit
from agent.host.identity import ProcessId, firmware_id, read_stripped, uptime
from agent.host.layout import ROOT_VARIABLE, Layout
from agent.host.locks import Lock
from agent.host.sidecar import Sidecar
from agent.promise.record import Owner
from agent.terminal import STDERR, STDIN, STDOUT

_LARGEST_BYTE = 255
_WAKE_PIPE_BYTES = 4096


class _Pipe(NamedTuple):
    reader: int
    writer: int


def this_machine() -> Machine:
    layout = Layout()
    if layout.moved:
        return MovedMachine(layout)
    return Machine(layout)


def runner_unit(phase: str) -> str:
    return f"bootstrap-agent-run@{phase}.service"


class Machine:
    why_no_power = ""  # If this is set, the agent may neither reboot nor power off.
    is_shared = False  # The files of a shared machine may serve several simulated instances within one boot.

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.clock = Clock()
        self.firmware_id = firmware_id(layout)
        self._sidecars: dict[str, Sidecar] = {}
        self._wake_pipe: _Pipe | None = None

    def deadline(self, seconds: float = math.inf) -> Deadline:
        return Deadline(seconds, clock=self.clock)

    def wall_time(self) -> float:
        return time.time()

    def uptime(self) -> float:
        """Unlike the clock, the uptime goes on through a hibernation."""
        return uptime()

    def jitter(self) -> float:
        """Return a random number from 0 to 1."""
        return os.urandom(1)[0] / _LARGEST_BYTE

    def boot_id(self) -> str:
        return read_stripped("/proc/sys/kernel/random/boot_id")

    def why_not_a_launch(self) -> str:
        """Return a sign that a person or a tool started this run on a live host, or nothing."""
        if self.has_terminal():
            return "it was started from a terminal"
        if self.has_cloud_init_finished():
            return "it began after cloud-init had finished"
        return ""

    def has_cloud_init_finished(self) -> bool:
        return any(os.path.lexists(root / "run/cloud-init/result.json") for root in self._cloud_init_roots())

    def is_started_by_cloud_init(self) -> bool:
        return CloudInit(self.layout).started_us()

    def has_terminal(self) -> bool:
        if any(os.isatty(fd) for fd in (STDIN, STDOUT, STDERR)):
            return True
        return _has_controlling_terminal()

    def repair(self) -> None:
        """Make the directory under /run, or bring it back."""
        self.layout.runtime.mkdir(parents=True, exist_ok=True)

    def lock(self, name: str) -> Lock:
        return Lock(self.layout.runtime / f"{name}.lock")

    def me(self) -> Owner:
        this_process = ProcessId.of(os.getpid())
        return Owner(this_process.pid, this_process.started)

    def is_alive(self, owner: Owner) -> bool:
        return ProcessId(owner.pid, owner.started).alive()

    def wait_for_exit(self, owner: Owner, seconds: float) -> bool:
        """Sleep until the process exits, and return whether it has.

        Raise OSError if it is gone already, or before Linux 5.3.
        """
        if not hasattr(os, "pidfd_open"):
            raise OSError("this Python was built without pidfd_open")

        with open(os.pidfd_open(owner.pid), "rb", buffering=0) as pidfd:
            return _wait_until_readable(pidfd.fileno(), seconds)

    def signal(self, owner: Owner, number: int) -> None:
        ProcessId(owner.pid, owner.started).signal(number)

    def quit(self) -> NoReturn:
        """End this process at once, from any of its threads."""
        os._exit(1)

    def on_signal(self, number: int, handler: Callable[[int], None]) -> None:
        signal.signal(number, lambda received, _frame: handler(received))

    def nap(self, seconds: float) -> None:
        """Sleep, until a signal with a handler comes or another thread calls `wake`."""
        if self._wake_pipe is None:
            self._wake_pipe = _Pipe(*os.pipe())
            os.set_blocking(self._wake_pipe.writer, False)
            signal.set_wakeup_fd(self._wake_pipe.writer, warn_on_full_buffer=False)
            # The first call does not sleep, as a signal may have come before there was a pipe.
            return

        was_woken = _wait_until_readable(self._wake_pipe.reader, seconds)
        if was_woken:
            os.read(self._wake_pipe.reader, _WAKE_PIPE_BYTES)

    def wake(self) -> None:
        if self._wake_pipe:
            os.write(self._wake_pipe.writer, b".")

    def in_background(self, work: Callable[[], None]) -> None:
        """Do the work in a thread. Raise RuntimeError if none can be started."""
        threading.Thread(target=work, daemon=True).start()

    def kill_commands(self, register: Path) -> None:
        process.kill_registered(register)

    def is_installed(self) -> bool:
        """Return whether the agent's package is still on the disk. Without it, no new process of the agent starts."""
        return os.path.exists(__file__)

    def has_units(self) -> bool:
        """Return whether the agent's own processes run as systemd's units."""
        return os.geteuid() == 0 and systemd.is_running()

    def is_unit(self) -> bool:
        """Return whether this process is one of the agent's units."""
        return "NOTIFY_SOCKET" in os.environ

    def install_units(self) -> None:
        """Put in the units that are missing, as on an image that has had only `pip install`."""
        if self.has_units():
            systemd.install_units(replace=False)

    def argv(self, *arguments: str) -> list[str]:
        """Return the command line for another of the agent's processes."""
        python = [sys.executable]
        is_in_virtual_environment = sys.prefix != sys.base_prefix
        if is_in_virtual_environment and "PYTHONPATH" not in os.environ:
            python.append("-I")
        return [*python, "-m", "agent", *arguments]

    def start(self, *arguments: str, share_output: bool = False) -> subprocess.Popen[bytes]:
        """Start another of the agent's processes, which outlives this one."""
        variables = dict(os.environ)
        variables.pop("NOTIFY_SOCKET", None)
        output = None if share_output else subprocess.DEVNULL
        return process.start_detached(self.argv(*arguments), env=variables, stdout=output, stderr=output)

    def start_unit(self, unit: str, seconds: float = 5) -> str:
        """Queue a unit's start, without waiting for it. Return what went wrong, if anything."""
        finished = systemd.systemctl("start", "--no-block", unit, seconds=seconds)
        if finished.status == 0:
            return ""
        return finished.error_line or "systemctl failed"

    def guard(self, phase: str) -> Sidecar:
        return self._sidecar(f"guard-{phase}", f"bootstrap-agent-guard@{phase}.service", "_guard", phase)

    def runner(self, phase: str) -> Sidecar:
        """Return the runner of a phase that restarts. The lock that shows that it lives is the run's own."""
        return self._sidecar(phase, runner_unit(phase), "_run", phase)

    def watcher(self) -> Sidecar:
        return self._sidecar("watcher", "bootstrap-agent.service", "resume")

    def write_marker(self, path: Path, code: int | None) -> None:
        """Write an exit code to the marker file. None removes the file."""
        if code is None:
            files.remove(files.resolve(path))
            return

        content = b"%d\n" % code
        try:
            files.write(path, content, owner=None, mode=0o644)
        except OSError:
            if code == 0 or not path.is_file():
                raise
            # No new file can be made, but an old 0 must not stand after a failure.
            files.resolve(path).write_bytes(content)

    def is_stopping(self) -> bool:
        return systemd.is_stopping()

    def hold_shutdowns(self) -> None:
        """Have a shutdown wait for a launch that is awaiting the userdata."""
        if self.has_units():
            systemd.start_hold_unit()

    def announce_shutdown(self) -> shutdown.Shutdown | None:
        """Let the runner know of the shutdown that has begun, if one has, and return it."""
        begun = shutdown.begun(self.layout)
        if begun:
            shutdown.announce(self.layout, begun)
        return begun

    def can_reboot(self) -> bool:
        """Return False where a reboot is only pretended. Raise if the run would not go on after a real one."""
        if self.why_no_power:
            return False
        if not systemd.resumes_at_boot():
            hint = "run `bootstrap-agent install`, under systemd"
            raise AgentError("step_failed", "nothing would go on with the run after a reboot", hint)
        return True

    def change_power(self, action: str) -> None:
        systemd.change_power(action)

    def _sidecar(self, name: str, unit: str, *arguments: str) -> Sidecar:
        if name not in self._sidecars:
            self._sidecars[name] = Sidecar(self, name, unit, *arguments)
        return self._sidecars[name]

    def _cloud_init_roots(self) -> list[Path]:
        return [self.layout.root]


class MovedMachine(Machine):
    """The machine under BOOTSTRAP_AGENT_ROOT. It has no units and no power.

    A random token under its /run stands for its boot, so emptying that directory is a reboot.
    """

    why_no_power = f"{ROOT_VARIABLE} is set"
    is_shared = True
    _boot_token = ""

    def boot_id(self) -> str:
        if not self._boot_token:
            self._boot_token = read_stripped(self.layout.runtime / "boot")
        return f"{super().boot_id()}/{self._boot_token}"

    def repair(self) -> None:
        super().repair()
        token_file = self.layout.runtime / "boot"
        if token_file.exists():
            return

        # The token is linked into place, so that it is never seen half-written.
        draft = self.layout.runtime / f"boot-{os.getpid()}"
        draft.write_text(self._boot_token or os.urandom(8).hex())
        try:
            with contextlib.suppress(FileExistsError):
                os.link(draft, token_file)
        finally:
            draft.unlink()

    def has_units(self) -> bool:
        return False

    def _cloud_init_roots(self) -> list[Path]:
        # With another IMDS, this machine's own cloud-init says nothing about the instance.
        is_simulated = "AWS_EC2_METADATA_SERVICE_ENDPOINT" in os.environ
        if is_simulated:
            return [self.layout.root]
        return [self.layout.root, Path("/")]


def _wait_until_readable(fd: int, seconds: float) -> bool:
    readable, _, _ = select.select([fd], [], [], seconds)
    return bool(readable)


def _has_controlling_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
