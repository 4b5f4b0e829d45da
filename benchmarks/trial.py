"""One contender's turn on a fresh instance, and rounds of such turns."""

import os
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from harness import Host

from . import peers
from .stand_in import BYTES_PER_SECOND, Launch, StandIn
from .workloads import CACHE, S3_FOLDER, files_under

BOTH_SIGNALS = ["CONTINUE", "SUCCESS"]
PEAK_POLL_SECONDS = 0.05
_PEAK_LINE = re.compile(r"VmHWM:\s+(?P<kilobytes>\d+) kB")


class Unfair(Exception):
    """A contender did not do the work, so its time means nothing."""


class Sample(NamedTuple):
    seconds: float
    cpu: float  # It is that of the process, and of the children that it waited for.
    peak_mb: float
    stand_in_cpu: float = 0


class Link(NamedTuple):
    """How the contenders reach S3."""

    bytes_per_second: float = BYTES_PER_SECOND  # The stand-in gives this to each connection.
    variables: tuple = ()  # These pairs of a name and a value lead to another server than the stand-in.


USUAL_LINK = Link()


class Bench:
    def __init__(self, rounds, peer_count, scale, warms_up):
        self.rounds = rounds
        self.peer_count = peer_count
        self._scale = scale
        self._warms_up = warms_up
        self._peer_keys = {}

    def __enter__(self):
        S3_FOLDER.mkdir(parents=True, exist_ok=True)
        self.stand_in = StandIn(S3_FOLDER)
        return self

    def __exit__(self, *_):
        self.stand_in.close()

    def scaled(self, number):
        return max(1, round(number * self._scale))

    @contextmanager
    def instance(self, link=USUAL_LINK, *, has_termination_hook=False):
        """Leaving the block kills all that the turn started. Its files are in the cache, since /tmp may be memory."""
        launch = Launch(has_termination_hook, link.bytes_per_second)
        with (
            self.stand_in.fresh_instance(launch) as (variables, peer_keys),
            tempfile.TemporaryDirectory(dir=CACHE, prefix="turn-") as directory,
        ):
            self._peer_keys = peer_keys
            variables.update(link.variables)
            variables["HOME"] = directory
            variables["PYTHONPATH"] = None  # The tests' start-up code is no part of a boot.
            with Host(Path(directory), variables) as host:
                yield host

    def agent(self, work, link=USUAL_LINK):
        with self.instance(link) as host:
            config = host.config(work.config())
            return self._boot(host, work.files, BOTH_SIGNALS, "run", config)

    def peer(self, script, work, link=USUAL_LINK, signals=BOTH_SIGNALS):
        with self.instance(link) as host:
            variables = {**peers.environment(), **self._peer_keys}
            # s5cmd has its own name for the endpoint.
            variables["S3_ENDPOINT_URL"] = host.env.get("AWS_ENDPOINT_URL_S3", host.env["AWS_ENDPOINT_URL"])
            path = host.config(script.encode(), "boot.sh")
            return self._boot(host, work.files, signals, path, program=["/bin/bash"], env=variables)

    def interleave(self, contenders, repeats=1):
        """Each round gives every contender one turn, and begins with a different one."""
        if self._warms_up:
            for take_turn in contenders.values():
                take_turn()

        names = list(contenders)
        samples = {name: [] for name in names}
        for number in range(self.rounds * repeats):
            first = number % len(names)
            for name in names[first:] + names[:first]:
                take_turn = contenders[name]
                samples[name].append(take_turn())
        return samples

    def _boot(self, host, files, signals, *arguments, **options):
        os.sync()  # Nobody is to pay for the last turn's writes.
        began = time.time()
        sample = timed(host, *arguments, **options)

        heard = self.stand_in.heard()
        if heard.signals != signals:
            raise Unfair(f"AWS heard {heard.signals}, not {signals}")
        _check_files(host.work, files)

        if signals:
            sample = sample._replace(seconds=heard.last_signal - began)
        return sample._replace(stand_in_cpu=heard.cpu)


def _check_files(directory, expected):
    found = files_under(directory)
    for name in sorted({*found, *expected}):
        if found.get(name) != expected.get(name):
            raise Unfair(f"files are missing, extra or wrong, such as {name}")


def timed(host, *arguments, **options):
    """Run a process, and measure it from its start to its exit."""
    output = host.directory / "output"
    with open(output, "wb") as file, ThreadPoolExecutor(1) as pool:
        began = time.perf_counter()
        process = host.spawn(*arguments, stdout=file, stderr=subprocess.STDOUT, **options)
        peak_mb = pool.submit(_watch_peak_mb, process.pid)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began

    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        last_output = output.read_text()[-2000:]
        raise Unfair(f"{process.args[0]} exited with {process.returncode}:\n{last_output}")
    return Sample(seconds, cpu=usage.ru_utime + usage.ru_stime, peak_mb=peak_mb.result())


def _watch_peak_mb(pid):
    """Follow a process's peak until it exits. ru_maxrss would not do, as a child inherits its parent's."""
    kilobytes = 0
    with suppress(FileNotFoundError, ProcessLookupError):
        while line := _PEAK_LINE.search(Path(f"/proc/{pid}/status").read_text()):
            kilobytes = int(line["kilobytes"])
            time.sleep(PEAK_POLL_SECONDS)
    return kilobytes * 1024 / 1e6
