"""The machine, as the core sees it: its clock, its boot, its processes and its power. One is chosen at start-up.

Whatever is slow to import is imported on use, as `status` needs a machine too.
"""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Callable, NoReturn

from agent.deadline import Clock, Deadline
from agent.errors import AgentError
from agent.host.identity import ProcessId, firmware_id, read_word
from agent.host.layout import ROOT_VARIABLE, Layout
from agent.promise.record import Owner

if TYPE_CHECKING:
    import subprocess

    from agent.host.locks import Lock
    from agent.host.sidecar import Sidecar


def this_machine() -> Machine:
    layout = Layout()
    return MovedMachine(layout) if layout.moved else Machine(layout)


class Machine:
    why_no_power = ""  # why the agent may neither reboot nor power off
    is_shared = False  # its files may serve several simulated instances within one boot

    def __init__(self, layout: Layout) -> None:
        self.layout, self.clock = layout, Clock()
        self.firmware_id = firmware_id(layout)
        self._sidecars: dict[str, Sidecar] = {}
        self._wake_pipe: tuple[int, ...] = ()

    def deadline(self, seconds: float = float("inf")) -> Deadline:
        return Deadline(seconds, clock=self.clock)

    def wall_time(self) -> float:
        return time.time()

    def uptime(self) -> float:
        """Unlike the clock, it goes on through a hibernation."""
        from agent.host.facts import uptime

        return uptime()

    def jitter(self) -> float:
        return os.urandom(1)[0] / 255

    def boot_id(self) -> str:
        return read_word("/proc/sys/kernel/random/boot_id")

    def why_not_a_launch(self) -> str:
        """A sign that a person or a tool started this run on a live host, or nothing."""
        if self.has_terminal():
            return "it was started from a terminal"
        if self.has_cloud_init_finished():
            return "it began after cloud-init had finished"
        return ""

    def has_cloud_init_finished(self) -> bool:
        return any(os.path.lexists(root / "run/cloud-init/result.json") for root in self._cloud_init_roots())

    def is_started_by_cloud_init(self) -> bool:
        from agent.host.cloud_init import CloudInit

        return CloudInit(self.layout).started_us()

    def has_terminal(self) -> bool:
        return any(map(os.isatty, (0, 1, 2))) or _has_controlling_terminal()

    def repair(self) -> None:
        """Make the directory under /run, or bring it back."""
        self.layout.runtime.mkdir(parents=True, exist_ok=True)

    def lock(self, name: str) -> Lock:
        from agent.host.locks import Lock

        return Lock(self.layout.runtime / f"{name}.lock")

    def me(self) -> Owner:
        return Owner(*ProcessId.of(os.getpid()))

    def is_alive(self, process: Owner) -> bool:
        return ProcessId(*process).alive()

    def wait_for_exit(self, process: Owner, seconds: float) -> bool:
        """Asleep all the while. Raises OSError if it is gone already, or before Linux 5.3."""
        import select

        if not hasattr(os, "pidfd_open"):
            raise OSError("this Python was built without pidfd_open")
        with open(os.pidfd_open(process.pid), "rb", buffering=0) as notice:
            return bool(select.select([notice], [], [], seconds)[0])

    def signal(self, process: Owner, number: int) -> None:
        ProcessId(*process).signal(number)

    def quit(self) -> NoReturn:
        """End this process at once, from any of its threads."""
        os._exit(1)

    def on_signal(self, number: int, handler: Callable[[int], None]) -> None:
        import signal

        signal.signal(number, lambda got, _frame: handler(got))

    def nap(self, seconds: float) -> None:
        """Sleep, until a signal with a handler comes or another thread calls `wake`."""
        import select
        import signal

        if not self._wake_pipe:
            self._wake_pipe = os.pipe()
            os.set_blocking(self._wake_pipe[1], False)
            signal.set_wakeup_fd(self._wake_pipe[1], warn_on_full_buffer=False)
        elif select.select(self._wake_pipe[:1], [], [], seconds)[0]:  # not the first time, as one may have been missed
            os.read(self._wake_pipe[0], 4096)

    def wake(self) -> None:
        if self._wake_pipe:
            os.write(self._wake_pipe[1], b".")

    def in_background(self, work: Callable[[], None]) -> None:
        """Raises RuntimeError if no thread can be started."""
        import threading

        threading.Thread(target=work, daemon=True).start()

    def kill_commands(self, register: Path) -> None:
        from agent.host import process

        process.kill_registered(register)

    def has_units(self) -> bool:
        """Whether the agent's own processes run as systemd's units."""
        from agent.host import systemd

        return os.geteuid() == 0 and systemd.is_running()

    def is_unit(self) -> bool:
        """Whether this process is one of them."""
        return "NOTIFY_SOCKET" in os.environ

    def install_units(self) -> None:
        """For an image that has had only `pip install`."""
        from agent.host import systemd

        if self.has_units():
            systemd.install_units(replace=False)

    def argv(self, *arguments: str) -> list[str]:
        """The command line for another of the agent's processes."""
        isolated = sys.prefix != sys.base_prefix and "PYTHONPATH" not in os.environ
        return [sys.executable, *(["-I"] if isolated else []), "-m", "agent", *arguments]

    def start(self, *arguments: str, share_output: bool = False) -> subprocess.Popen[bytes]:
        from agent.host import process

        streams = {"stdout": None, "stderr": None} if share_output else {}
        variables = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
        return process.start_detached(self.argv(*arguments), env=variables, **streams)

    def start_unit(self, unit: str, seconds: float = 5) -> str:
        """Queue its start, without waiting for that. Returns what went wrong, if anything."""
        from agent.host import systemd

        asked = systemd.systemctl("start", "--no-block", unit, seconds=seconds)
        return (" ".join(asked.stderr.split()) or "systemctl failed") if asked.status else ""

    def guard(self, phase: str) -> Sidecar:
        return self._sidecar(f"guard-{phase}", f"bootstrap-agent-guard@{phase}.service", "_guard", phase)

    def watcher(self) -> Sidecar:
        return self._sidecar("watcher", "bootstrap-agent.service", "resume")

    def write_marker(self, path: Path, code: int | None) -> None:
        """None removes it."""
        from agent.host import files

        if code is None:
            files.remove(files.resolve(path))
            return
        try:
            files.write(path, b"%d\n" % code, None, 0o644)
        except OSError:
            if not (code and path.is_file()):
                raise
            files.resolve(path).write_bytes(b"%d\n" % code)  # no new file can be made, but an old 0 must not stand

    def is_stopping(self) -> bool:
        from agent.host import systemd

        return systemd.is_stopping()

    def hold_shutdowns(self) -> None:
        """Have a shutdown wait for a launch that is awaiting the userdata."""
        from agent.host import shutdown

        if self.has_units():
            shutdown.arm_hold()

    def announce_shutdown(self) -> bool:
        """Let the runner know of the shutdown that has begun. Tells whether one has."""
        from agent.host import shutdown

        begun = shutdown.begun(self.layout)
        if begun:
            shutdown.announce(self.layout, begun)
        return bool(begun)

    def can_reboot(self) -> bool:
        """False where a reboot is only pretended."""
        from agent.host import systemd

        if not (self.why_no_power or systemd.resumes_at_boot()):
            hint = "run `bootstrap-agent install`, under systemd"
            raise AgentError("step_failed", "nothing would go on with the run after a reboot", hint)
        return not self.why_no_power

    def change_power(self, action: str) -> None:
        from agent.host import systemd

        systemd.change_power(action)

    def _sidecar(self, name: str, unit: str, *arguments: str) -> Sidecar:
        if name not in self._sidecars:
            from agent.host.sidecar import Sidecar

            self._sidecars[name] = Sidecar(self, name, unit, *arguments)
        return self._sidecars[name]

    def _cloud_init_roots(self) -> list[Path]:
        return [self.layout.root]


class MovedMachine(Machine):
    """Under BOOTSTRAP_AGENT_ROOT. It has booted anew when its /run was emptied, and has no units and no power."""

    why_no_power = f"{ROOT_VARIABLE} is set"
    is_shared = True
    _token = ""

    def boot_id(self) -> str:
        self._token = self._token or read_word(self.layout.runtime / "boot")
        return f"{super().boot_id()}/{self._token}"

    def repair(self) -> None:
        super().repair()
        if not (self.layout.runtime / "boot").exists():
            draft = self.layout.runtime / f"boot-{os.getpid()}"
            draft.write_text(self._token or os.urandom(8).hex())
            try:
                os.link(draft, self.layout.runtime / "boot")  # so that it is never seen half-written
            except FileExistsError:
                pass
            finally:
                draft.unlink()

    def has_units(self) -> bool:
        return False

    def _cloud_init_roots(self) -> list[Path]:
        # With another IMDS, this machine's own cloud-init says nothing about the instance.
        is_simulated = "AWS_EC2_METADATA_SERVICE_ENDPOINT" in os.environ
        return [self.layout.root] if is_simulated else [self.layout.root, Path("/")]


def _has_controlling_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
