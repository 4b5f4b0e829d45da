"""A guest under systemd-nspawn."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from . import settings
from .commands import Result, host
from .guest import RUN_THE_AGENT, Guest
from .nspawn import nspawn
from .overlay import inside

REBOOTED = 133  # Under --keep-unit, nspawn leaves the restart to its caller.


class Machine(Guest):
    patience = 240  # One wait may be for dozens of steps, on a busy machine.

    def __init__(self, root: Path, console: Path, environment: Mapping[str, str], network: Path) -> None:
        super().__init__(root, console, environment)
        self._network = network
        self._nspawn: subprocess.Popen[bytes] | None = None
        self._supervisor = threading.Thread()

    @property
    def is_on(self) -> bool:
        return self._supervisor.is_alive()

    def boot(self, userdata: str | bytes = RUN_THE_AGENT, instance_id: str = "first") -> None:
        """Powers on. cloud-init runs `userdata` once for each `instance_id`."""
        assert not self.is_on
        settings.seed(self.root, instance_id, userdata, self.environment)
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)
        self._supervisor.start()
        self._wait_for_init()

    def reboot(self) -> None:
        following = self.boots + 1
        self._ask_systemd(signal.SIGRTMIN + 5)
        self.wait_for_boot(following)

    def shut_down(self) -> None:
        self._ask_systemd(signal.SIGRTMIN + 4)
        self.wait_until_off()

    def kill(self) -> None:
        """Ends every process at once. Unlike a power cut, this loses no unsynced write."""

        def killed() -> bool:
            if init := self._init():
                with suppress(ProcessLookupError):
                    os.kill(init, signal.SIGKILL)
            return not self.is_on

        self.wait_until(killed, "the container to die")

    def on_disk(self, path: str) -> Path:
        """A file of the root filesystem, readable while the guest is off."""
        return inside(self.root, path)

    def tell_every_unit_about_aws(self) -> None:
        """For a boot in which the agent starts without userdata to hand it the simulator's address."""
        settings.set_default_environment(self.root, self.environment)

    def diagnostics(self) -> str:
        journal = host("journalctl", f"--root={self.root}", "--merge", "-o", "short-precise", check=False)
        files = [
            self.on_disk("/var/log/cloud-init-output.log"),
            self.on_disk("/var/lib/bootstrap-agent/status.json"),
            *sorted(self.on_disk("/var/log/bootstrap-agent").rglob("*")),
        ]
        parts = {"console": self.console()[-3000:], "journal": journal.stdout[-15000:]}
        parts.update({file.name: file.read_text(errors="replace")[-6000:] for file in files if file.is_file()})
        return "\n".join(f"--- {name}\n{text}" for name, text in parts.items())

    def _supervise(self) -> None:
        # A read-only console, unlike a piped one, gives the guest a /dev/console.
        options = ("--boot", "--console=read-only", f"--network-namespace-path={self._network}")
        while True:
            with nspawn(self.root) as container, self._console.open("ab") as console:
                self._nspawn = subprocess.Popen(
                    [*container, *options], stdin=subprocess.DEVNULL, stdout=console, stderr=console
                )
                self.boots += 1
                if self._nspawn.wait() != REBOOTED:
                    return

    def _init(self) -> int | None:
        """The guest's PID 1, once it is systemd: before that, its root may still be the host's."""
        if self._nspawn is None or self._nspawn.returncode is not None:
            return None
        with suppress(OSError):
            for child in Path(f"/proc/{self._nspawn.pid}/task/{self._nspawn.pid}/children").read_text().split():
                if Path(f"/proc/{child}/comm").read_text() in ("systemd\n", "systemd-shutdow\n"):
                    return int(child)
        return None

    def _wait_for_init(self) -> int:
        def listening() -> int | None:
            assert self.is_on, "the container is off"
            init = self._init()
            return init if init and os.path.exists(f"/proc/{init}/root/run/systemd/private") else None

        return self.wait_until(listening, "systemd to start")

    def _ask_systemd(self, request: int) -> None:
        os.kill(self._wait_for_init(), request)

    def _execute(self, argv: list[str]) -> Result[str]:
        enter = ("nsenter", f"--target={self._wait_for_init()}", "--all", "--root", "--wd")
        # The clock and the kernel are the host's.
        confine = ("setpriv", "--bounding-set=-sys_time,-sys_module,-sys_rawio")
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen([*enter, *confine, *argv], text=True, errors="replace", **streams) as command:
            for _ in range(int(self.patience * 2)):
                with suppress(subprocess.TimeoutExpired):
                    output = command.communicate(timeout=0.5)
                    return subprocess.CompletedProcess(argv, command.returncode, *output)
                # A shutdown stops every process for a moment. nsenter then stops itself too, and no one wakes it.
                command.send_signal(signal.SIGCONT)
            command.kill()
        raise TimeoutError(f"waited {self.patience} s for {argv[-1]}")
