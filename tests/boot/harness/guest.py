"""What a test can do with any guest, container or virtual machine."""

from __future__ import annotations

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Callable, TypeVar

from . import settings
from .commands import Result, checked
from .overlay import write

T = TypeVar("T")

RUN_THE_AGENT = "#!/bin/sh\nexec bootstrap-agent run\n"
DETACH = "#!/bin/sh\nexec bootstrap-agent run --detach\n"
NO_AGENT = "#!/bin/sh\n"
GUARD = "bootstrap-agent-guard@launch.service"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"


class Guest(ABC):
    patience: float
    """How many seconds any one wait may take."""

    def __init__(self, root: Path, console: Path, environment: Mapping[str, str]) -> None:
        self.root = root
        self.environment = dict(environment)
        self.boots = 0
        self._console = console
        console.touch()
        settings.prepare(root)

    @property
    @abstractmethod
    def is_on(self) -> bool:
        """True during a reboot too."""

    @abstractmethod
    def _execute(self, argv: list[str]) -> Result[str]: ...

    @abstractmethod
    def diagnostics(self) -> str: ...

    def write(self, path: str, content: str | bytes, mode: int = 0o644) -> None:
        """Puts a file in the image, before it boots."""
        write(self.root, path, content, mode)

    def configure(self, config: str) -> None:
        self.write("/etc/bootstrap-agent/config.yaml", config)

    def run(self, script: str, check: bool = True) -> Result[str]:
        """Runs shell text as root in the guest, with no terminal."""
        variables = [f"{name}={value}" for name, value in {"PATH": PATH, **self.environment}.items()]
        result = self._execute(["env", "-i", *variables, "sh", "-ec", script])
        return checked(result) if check else result

    def read(self, path: str) -> str:
        return self.run(f"cat '{path}'").stdout

    def exists(self, path: str) -> bool:
        return self.run(f"test -e '{path}'", check=False).returncode == 0

    def console(self) -> str:
        """All that every boot so far has printed on the console."""
        return self._console.read_text(errors="replace")

    def status(self) -> dict[str, Any]:
        return json.loads(self.run("bootstrap-agent status --json", check=False).stdout)

    def unit(self, name: str, attribute: str = "ActiveState") -> str:
        return self.run(f"systemctl show --value -p {attribute} {name}", check=False).stdout.strip()

    def journal(self, matches: str = "") -> list[dict[str, Any]]:
        lines = self.run(f"journalctl --sync; journalctl --all --output=json {matches}").stdout.splitlines()
        return [json.loads(line) for line in lines]

    def wait_until(self, condition: Callable[[], T], what: str) -> T:
        give_up = time.monotonic() + self.patience
        while not (result := condition()):
            assert time.monotonic() < give_up, f"waited {self.patience} s for {what}"
            time.sleep(0.1)
        return result

    def wait_for_boot(self, number: int) -> None:
        self.wait_until(lambda: self.boots >= number, f"boot {number}")

    def wait_until_off(self) -> None:
        self.wait_until(lambda: not self.is_on, "the guest to power off")

    def wait_for_file(self, path: str) -> None:
        self.wait_until(lambda: self.exists(path), path)

    def wait_for_cloud_init(self) -> None:
        """Until this boot's userdata has ended, however it ended."""
        self.wait_until(lambda: self.unit("cloud-final") in ("active", "failed"), "cloud-final to end")

    def agent_processes(self) -> list[int]:
        found = self.run("pgrep --full '^/opt/bootstrap-agent/bin/python' || test $? = 1")
        return [int(pid) for pid in found.stdout.split()]

    def wait_for_agent_to_end(self) -> None:
        self.wait_until(lambda: not self.agent_processes(), "the agent's processes to end")
