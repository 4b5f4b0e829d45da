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

from .report import figure, peak_memory, times
from .stand_in import BUCKET, LATENCY
from .trial import Unfair, timed

DAY = 86400
FAILING = 20  # One boot in this many fails.
EVIDENCE_FILES = ("status.json", "summary.txt", "steps.log", "agent.jsonl", "diagnostics.txt")
SLOWEST_STEPS = tuple({"name": f"step {number}", "seconds": 10 / number} for number in range(1, 6))


def fleet(bench):
    """`fleet` over 10,000 boots in the window: alone, and among 100,000"""
    window = bench.scaled(10_000)
    everything = bench.scaled(100_000)
    contenders = {
        "alone": partial(_turn, window, total=window),
        "among all": partial(_turn, window, total=everything),
    }
    samples = bench.interleave(contenders)

    medians = times(samples)
    figure("among all / alone", medians["among all"] / medians["alone"], "x")
    peak_memory("peak memory", samples["alone"] + samples["among all"])


def _turn(window, total):
    with (
        _bucket(window, total) as variables,
        TemporaryDirectory() as folder,
        Host(Path(folder), variables) as host,
    ):
        sample = timed(host, "fleet", f"s3://{BUCKET}/")
        output = (host.directory / "output").read_text()
    if f" of {window} runs failed" not in output:
        raise Unfair(f"it did not find {window} runs:\n{output}")
    return sample


@contextmanager
def _bucket(window, total):
    context = multiprocessing.get_context("spawn")
    pipe, servers_pipe = context.Pipe()
    server = context.Process(target=_serve, args=(servers_pipe, window, total), daemon=True)
    server.start()
    try:
        yield pipe.recv()
    finally:
        server.kill()
        server.join()


def _serve(pipe, window, total):
    with SimulatedAws() as aws:
        for number in range(total):
            # The factor keeps each boot clear of the window's edge, which is one day back.
            factor = 0.9 if number < window else 1.1
            age = number / window * DAY * factor
            _put_boot(aws, number, time.time() - age)

        aws.s3.latency = LATENCY
        pipe.send({**aws.environment(), **aws.user_credentials})
        pipe.recv()  # This waits until the process is killed.


def _put_boot(aws, number, ended):
    # Real ids are in no order of time, so these are scattered.
    instance_id = f"i-{number * 7919 % 100_003:017x}"
    line = BootLine(
        stamp_of(ended),
        instance_id,
        "launch",
        "succeeded",
        seconds=40,
        zone="us-east-1a",
        group_name="web",
        fingerprint="f" * 64,
        slowest=SLOWEST_STEPS,
    )

    has_failed = number % FAILING == 0
    if has_failed:
        last_lines = ("x" * 80,) * 6
        line = line._replace(state="failed", code="step_failed", message="exit 1", last_lines=last_lines)
        for name in EVIDENCE_FILES:
            aws.s3.put(BUCKET, f"{instance_id}/{name}", b"{}", modified=ended)
    aws.s3.put(BUCKET, line.key, json.dumps(line._asdict()).encode())
