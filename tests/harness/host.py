"""A machine under test: a temporary root, and the installed command."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

COMMAND = str(Path(sys.executable).with_name("bootstrap-agent"))
STARTUP = str(Path(__file__).with_name("startup"))
STAND_INS = Path(__file__).with_name("stand-ins")
_POLL_SECONDS = 0.03


def until(condition, seconds=60):
    """Wait for a condition, and return what it gave."""
    limit = time.monotonic() + seconds
    while True:
        value = condition()
        if value:
            return value
        assert time.monotonic() < limit, f"it never came true: {condition}"
        time.sleep(_POLL_SECONDS)


def allow(seconds, mishap):
    """Give something that must not happen the time to. A slow machine can miss a fault this way, but not invent one."""
    limit = time.monotonic() + seconds
    until(lambda: mishap() or time.monotonic() > limit, seconds + 60)


def _read_proc(pid, name):
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _fields(pid, name):
    return set(_read_proc(pid, name).split(b"\0"))


def _catches(pid, number):
    mask = re.search(rb"SigCgt:\s*(\w+)", _read_proc(pid, "status"))
    if not mask:
        return False
    bit = 1 << (number - 1)
    return bool(int(mask[1], 16) & bit)


class Result(NamedTuple):
    code: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr


class Host:
    def __init__(self, directory, variables):
        self.directory = directory
        self.root = directory / "root"
        self.work = directory / "work"
        self.state = self.root / "var/lib/bootstrap-agent"
        self.runtime = self.root / "run/bootstrap-agent"
        self.work.mkdir(parents=True)
        self._started = []
        self._refused = directory / "refused-addresses"
        # The environment is built from nothing, so that no credential, profile or proxy of the developer's gets in.
        self.env = {
            "PATH": f"{Path(COMMAND).parent}:{STAND_INS}:/usr/bin:/bin",
            "BOOTSTRAP_AGENT_ROOT": str(self.root),
            "PYTHONPATH": STARTUP,
            "TEST_REFUSED_ADDRESSES": str(self._refused),
            "TEST_HOST": str(directory),
            "WORK": str(self.work),
            **variables,
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_everything()
        assert not self._refused.exists(), f"the agent tried to reach {self._refused.read_text()}"

    def config(self, text, name="config.yaml"):
        """Write a config. WORK/ in it stands for a directory that steps may change; scripts can use $WORK."""
        path = self.directory / name
        if isinstance(text, dict):
            text = json.dumps(text)
        if isinstance(text, str):
            text = re.sub(r"(?<!\$)WORK/", lambda _: f"{self.work}/", textwrap.dedent(text))
            text = text.encode()
        path.write_bytes(text)
        return str(path)

    def set_firmware_id(self, instance_id):
        tag = self.root / "sys/devices/virtual/dmi/id/board_asset_tag"
        tag.parent.mkdir(parents=True, exist_ok=True)
        tag.write_text(f"{instance_id}\n")

    def spawn(self, *arguments, env=None, program=(COMMAND,), **options):
        """Start the command. A variable that is None in `env` is unset. The other options are Popen's."""
        options.setdefault("stdin", subprocess.DEVNULL)
        options.setdefault("stdout", subprocess.PIPE)
        options.setdefault("stderr", subprocess.PIPE)

        variables = dict(self.env)
        variables.update(env or {})
        variables = {name: value for name, value in variables.items() if value is not None}

        # A session of its own has no terminal, like userdata.
        process = subprocess.Popen(
            [*program, *map(str, arguments)], env=variables, cwd=self.directory, start_new_session=True, **options
        )
        self._started.append(process)
        return process

    def agent(self, *arguments, input=None, **options):
        if input is not None:
            options["stdin"] = subprocess.PIPE
        if isinstance(input, str):
            input = input.encode()

        process = self.spawn(*arguments, **options)
        stdout, stderr = process.communicate(input)
        result = Result(process.returncode, (stdout or b"").decode(), (stderr or b"").decode())

        assert "Traceback" not in result.output, result.output
        assert "internal_error" not in result.output, result.output + self.read_log()
        return result

    def run(self, config, *flags, **options):
        return self.agent("run", self.config(config), *flags, **options)

    def start(self, config, *flags, **options):
        """Begin a run, and do not wait for it."""
        options.setdefault("stdout", subprocess.DEVNULL)
        options.setdefault("stderr", subprocess.DEVNULL)
        return self.spawn("run", self.config(config), *flags, **options)

    def succeed(self, config, *flags, **options):
        """Run a config that must work, and return its steps by name."""
        result = self.run(config, *flags, **options)
        assert result.code == 0, result.output
        return {step["name"]: step for step in self._run_that_ended("succeeded", flags)["steps"]}

    def fail(self, config, *flags, **options):
        """Run a config that must fail, and return the reason."""
        result = self.run(config, *flags, **options)
        assert result.code == 1, result.output
        return self._run_that_ended("failed", flags)["reason"]

    def _run_that_ended(self, state, flags):
        """Read the run from status.json where that holds it, which saves a start of Python."""
        if "--again" in flags:
            return self.status()["rerun"]
        published = self.published()
        return published if published["state"] == state else self.status()

    def status(self):
        return json.loads(self.agent("status", "--json").stdout)

    def steps(self, rerun=False):
        status = self.status()
        run = status["rerun"] if rerun else status
        return {step["name"]: step for step in run["steps"]}

    def signals(self):
        return {entry["target"]: entry["state"] for entry in self.status()["signals"]}

    def published(self):
        """Read status.json, which is cheap enough to poll."""
        try:
            return json.loads((self.state / "status.json").read_text())
        except (FileNotFoundError, NotADirectoryError):
            return {"state": "never_ran", "steps": [], "signals": [], "phases": {}}

    def published_signals(self):
        return {entry["target"]: entry["state"] for entry in self.published()["signals"]}

    def found(self):
        """What the launch has learnt of its listeners so far."""
        path = self.runtime / "launch/found.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def marker(self):
        try:
            return (self.state / "exit-code").read_text()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read_log(self):
        path = self.root / "var/log/bootstrap-agent/agent.jsonl"
        return path.read_text() if path.exists() else ""

    def wait_for_file(self, name):
        until((self.work / name).exists)

    def lines(self, name):
        path = self.work / name
        return path.read_text().splitlines() if path.exists() else []

    def processes(self, *words):
        """The pids of what this host started, found by a variable that only it sets, with those words in the argv."""
        mark = f"TEST_HOST={self.directory}".encode()
        wanted = {word.encode() for word in words}
        pids = []
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            if mark in _fields(pid, "environ") and wanted <= _fields(pid, "cmdline"):
                pids.append(int(pid))
        return pids

    def signal(self, pids, number):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill_everything(self):
        """All are frozen before any is killed, so that none sees another die."""
        while True:
            pids = self.processes()
            if not pids:
                break
            for number in (signal.SIGSTOP, signal.SIGKILL):
                self.signal({*pids, *self.processes()}, number)
            time.sleep(0.01)

        for process in self._started:
            process.kill()
            process.wait()
            for stream in filter(None, (process.stdout, process.stderr)):
                stream.close()
        self._started.clear()

    def cut_power(self):
        self.kill_everything()
        shutil.rmtree(self.root / "run", ignore_errors=True)

    def nudge_watcher(self):
        """Have the watcher poll IMDS now, rather than within five seconds."""
        until(lambda: '"watching"' in self.read_log())
        # A watcher that is still starting would die of the signal, and is about to poll anyway.
        watchers = [pid for pid in self.processes("resume") if _catches(pid, signal.SIGHUP)]
        self.signal(watchers, signal.SIGHUP)
