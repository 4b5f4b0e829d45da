"""One contender's turn on a fresh instance, and rounds of such turns."""

import os
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from harness import Host

from . import peers
from .stand_in import StandIn
from .workloads import CACHE, S3_FOLDER, files_under

BOTH_SIGNALS = ["CONTINUE", "SUCCESS"]


class Unfair(Exception):
    """A contender did not do the work, so its time means nothing."""


class Sample(NamedTuple):
    seconds: float
    peak_mb: float
    stand_in_cpu: float


class Bench:
    def __init__(self, rounds, peer_count, scale, warms_up):
        self.rounds = rounds
        self.peer_count = peer_count
        self._scale = scale
        self._warms_up = warms_up

    def __enter__(self):
        S3_FOLDER.mkdir(parents=True, exist_ok=True)
        self.stand_in = StandIn(S3_FOLDER)
        return self

    def __exit__(self, *_):
        self.stand_in.close()

    def scaled(self, number):
        return max(1, round(number * self._scale))

    @contextmanager
    def instance(self, drains=False):
        """Leaving the block kills all that the turn started. Its files are in the cache, since /tmp may be memory."""
        with (
            self.stand_in.fresh_instance(drains) as (variables, self._keys),
            tempfile.TemporaryDirectory(dir=CACHE, prefix="turn-") as directory,
            Host(Path(directory), {**variables, "HOME": directory, "PYTHONPATH": None}) as host,
        ):
            yield host

    def agent(self, work):
        with self.instance() as host:
            return self._boot(host, work.files, BOTH_SIGNALS, "run", host.config(work.config()))

    def peer(self, script, files, signals=BOTH_SIGNALS):
        with self.instance() as host:
            variables = {**peers.environment(), **self._keys, "S3_ENDPOINT_URL": host.env["AWS_ENDPOINT_URL"]}
            path = host.config(script.encode(), "boot.sh")
            return self._boot(host, files, signals, path, program=["/bin/bash"], env=variables)

    def interleave(self, contenders, repeats=1):
        """Each round gives every contender one turn, and begins with a different one."""
        names = list(contenders)
        samples = {name: [] for name in names}
        first_round = -1 if self._warms_up else 0
        for number in range(first_round, self.rounds * repeats):
            first = number % len(names)
            for name in names[first:] + names[:first]:
                sample = contenders[name]()
                if number >= 0:
                    samples[name].append(sample)
        return samples

    def _boot(self, host, files, signals, *arguments, **options):
        os.sync()  # Nobody is to pay for the last turn's writes.
        began = time.time()
        whole = timed(host, *arguments, **options)
        heard = self.stand_in.heard()
        if heard.signals != signals:
            raise Unfair(f"AWS heard {heard.signals}, not {signals}")
        wrong = set(files_under(host.work).items()) ^ set(files.items())
        if wrong:
            raise Unfair(f"files are missing, extra or wrong, such as {min(wrong)[0]}")

        seconds = heard.last_signal - began if signals else whole.seconds
        return Sample(seconds, whole.peak_mb, heard.cpu)


def timed(host, *arguments, **options):
    """Run a process, and measure it from its start to its exit."""
    output = host.directory / "output"
    with open(output, "wb") as file:
        began = time.perf_counter()
        process = host.spawn(*arguments, stdout=file, stderr=subprocess.STDOUT, **options)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise Unfair(f"{process.args[0]} exited with {process.returncode}:\n{output.read_text()[-2000:]}")
    return Sample(seconds, usage.ru_maxrss * 1024 / 1e6, 0)
