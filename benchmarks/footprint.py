"""The measures of memory and of idle CPU."""

import json
import sys
import time
from functools import partial
from pathlib import Path

from harness import until

from .polls import memory_mb
from .report import figure, peak_memory
from .trial import Unfair, timed
from .workloads import workload

WATCHED = {"steps": [{"run": "true"}], "on_terminate": [{"run": "true"}]}
GUARDED = {"evidence": "s3://logs/", "steps": [{"run": 'touch "$WORK/begun"; exec sleep 1700'}]}
POLLS_SCRIPT = Path(__file__).with_name("polls.py")
START_UP_SECONDS = 3


def memory(bench):
    """the runner's peak while it fetches 256 MiB, and 2.5 GiB"""
    small_mib = bench.scaled(256)
    large_mib = bench.scaled(2560)
    contenders = {
        "small": partial(bench.agent, workload(large_mib=small_mib)),
        "large": partial(bench.agent, workload(large_mib=large_mib)),
    }
    samples = bench.interleave(contenders)

    small_peak = peak_memory(f"{small_mib} MiB", samples["small"])
    large_peak = peak_memory(f"{large_mib} MiB", samples["large"])
    figure("larger / smaller", large_peak / small_peak, "x")


def guard(bench):
    """the guard at rest, during a long step, with evidence so that it holds S3's client too"""
    with bench.instance() as host:
        host.start(GUARDED)
        host.wait_for_file("begun")
        [pid] = until(lambda: host.processes("_guard"))
        _measure_at_rest(bench, pid)


def watcher(bench):
    """the watcher at rest, polling IMDS for scale-in and Spot notices"""
    with bench.instance(has_termination_hook=True) as host:
        timed(host, "run", host.config(WATCHED))
        until(lambda: '"watching"' in host.read_log())
        [pid] = host.processes("resume")
        _measure_at_rest(bench, pid)


def growth(bench):
    """the watcher over 100,000 polls, which is about six days"""
    polls = bench.scaled(100_000)
    with bench.instance(has_termination_hook=True) as host:
        timed(host, "run", host.config(WATCHED))
        host.kill_everything()

        result_file = host.work / "figures"
        timed(host, POLLS_SCRIPT, polls, result_file, program=[sys.executable, "-I"])
        before, after = json.loads(result_file.read_text())
        polls_seen = bench.stand_in.heard().calls["meta-data/spot/instance-action"]
    if polls_seen < polls:
        raise Unfair(f"IMDS saw {polls_seen} polls, not {polls}")

    cpu = after["cpu"] - before["cpu"]
    figure("resident memory at first", before["resident"], "MB")
    figure(f"growth over {polls:,} polls", after["resident"] - before["resident"], "MB")
    figure("growth in open files", after["files"] - before["files"])
    figure("growth of its log", after["log"] - before["log"], "B")
    figure("CPU for each poll", cpu / polls * 1000, "ms")


def _measure_at_rest(bench, pid):
    time.sleep(START_UP_SECONDS)
    seconds = bench.scaled(60)
    cpu_before = _cpu_seconds(pid)
    time.sleep(seconds)
    cpu = _cpu_seconds(pid) - cpu_before

    figure(f"CPU over {seconds} s, of one core", cpu / seconds * 100, "%")
    figure("resident memory", memory_mb(pid, "Rss"), "MB")
    figure("of which not backed by files", memory_mb(pid, "Anonymous"), "MB")


def _cpu_seconds(pid):
    """/proc would not do, as it counts in steps of 10 ms."""
    clock_id = (~pid << 3) | 2  # This is what clock_getcpuclockid(3) gives.
    return time.clock_gettime(clock_id)
