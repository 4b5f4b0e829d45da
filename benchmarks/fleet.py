"""The measure of `fleet`."""

import json
import multiprocessing
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import Host

from agent.state.boot_line import BootLine, stamp_of
from agent.tools.simulator import SimulatedAws

from .report import figure, spread
from .stand_in import BUCKET, LATENCY
from .trial import Unfair, timed

DAY = 86400
FAILING = 20  # One boot in this many fails.


def fleet(bench):
    """`fleet` over 10,000 boots in the window: alone, and among 100,000"""
    window = bench.scaled(10_000)
    everything = bench.scaled(100_000)
    samples = bench.interleave({f"among {total:,}": partial(_turn, window, total) for total in (window, everything)})
    alone, among = (spread(name, [turn.seconds for turn in turns], "s") for name, turns in samples.items())
    figure("the time among all", among, "s", "<", 30)
    figure("among all / alone", among / alone, "x")
    figure("peak memory", max(turn.peak_mb for turns in samples.values() for turn in turns), "MB", "<", 200)


def _turn(window, total):
    with _bucket(window, total) as variables, TemporaryDirectory() as folder, Host(Path(folder), variables) as host:
        sample = timed(host, "fleet", f"s3://{BUCKET}/")
        output = (host.directory / "output").read_text()
        if f" of {window} runs failed" not in output:
            raise Unfair(f"it did not find {window} runs:\n{output}")
    return sample


@contextmanager
def _bucket(window, total):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    server = context.Process(target=_serve, args=(theirs, window, total), daemon=True)
    server.start()
    try:
        yield ours.recv()
    finally:
        server.kill()
        server.join()


def _serve(pipe, window, total):
    slowest = tuple({"name": f"step {number}", "seconds": 10 / number} for number in range(1, 6))
    with SimulatedAws() as aws:
        for number in range(total):
            # The factor keeps each boot clear of the window's edge, which is one day back.
            factor = 0.9 if number < window else 1.1
            age = number / window * DAY * factor
            line = BootLine(stamp_of(time.time() - age), f"i-{number * 7919 % 100_003:017x}", "launch", "succeeded")
            line = line._replace(seconds=40, zone="us-east-1a", group_name="web", fingerprint="f" * 64, slowest=slowest)
            if number % FAILING == 0:
                line = line._replace(state="failed", code="step_failed", message="exit 1", last_lines=("x" * 80,) * 6)
                for name in ("status.json", "summary.txt", "steps.log", "agent.jsonl", "diagnostics.txt"):
                    aws.s3.put(BUCKET, f"{line.instance_id}/{name}", b"{}", modified=time.time() - age)
            aws.s3.put(BUCKET, line.key, json.dumps(line._asdict()).encode())
        aws.s3.latency = LATENCY
        pipe.send({**aws.environment(), **aws.user_credentials})
        pipe.recv()
