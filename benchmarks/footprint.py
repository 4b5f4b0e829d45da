"""The measures of memory and of idle CPU."""

import json
import sys
import time
from functools import partial
from pathlib import Path

from harness import until

from .polls import memory_mb
from .report import figure, spread
from .trial import Unfair, timed
from .workloads import workload

WATCHED = {"steps": [{"run": "true"}], "on_terminate": [{"run": "true"}]}


def memory(bench):
    """the runner's peak while it fetches 256 MiB, and 2.5 GiB"""
    sizes = (bench.scaled(256), bench.scaled(2560))
    samples = bench.interleave({f"{size} MiB": partial(bench.agent, workload(large_mib=size)) for size in sizes})
    small, large = (spread(name, [turn.peak_mb for turn in turns], "MB") for name, turns in samples.items())
    figure("the higher peak", max(small, large), "MB", "<", 150)
    figure("larger / smaller", large / small, "x", "<=", 1.1)


def guard(bench):
    """the guard at rest, during a long step, with evidence so that it holds S3's client too"""
    with bench.instance() as host:
        host.start({"evidence": "s3://logs/", "steps": [{"run": 'touch "$WORK/begun"; exec sleep 1700'}]})
        host.wait_for_file("begun")
        [pid] = until(lambda: host.processes("_guard"))
        _at_rest(bench, pid, most_mb=80)


def watcher(bench):
    """the watcher at rest, polling IMDS for scale-in and Spot notices"""
    with bench.instance(drains=True) as host:
        timed(host, "run", host.config(WATCHED))
        until(lambda: '"watching"' in host.read_log())
        [pid] = host.processes("resume")
        _at_rest(bench, pid, most_mb=50)


def growth(bench):
    """the watcher over 100,000 polls, which is about six days"""
    polls = bench.scaled(100_000)
    with bench.instance(drains=True) as host:
        timed(host, "run", host.config(WATCHED))
        host.kill_everything()
        timed(host, Path(__file__).with_name("polls.py"), polls, host.work / "figures", program=[sys.executable, "-I"])
        before, after = json.loads((host.work / "figures").read_text())
        seen = bench.stand_in.heard().calls["meta-data/spot/instance-action"]
        if seen < polls:
            raise Unfair(f"IMDS saw {seen} polls, not {polls}")
    figure("resident memory at first", before["resident"], "MB")
    figure(f"growth over {polls:,} polls", after["resident"] - before["resident"], "MB", "<", 1)
    figure("growth in open files", after["files"] - before["files"], "", "<=", 0)
    figure("growth of its log", after["log"] - before["log"], "B", "<=", 0)
    figure("CPU for each poll", (after["cpu"] - before["cpu"]) / polls * 1000, "ms")


def _at_rest(bench, pid, most_mb):
    # clock_getcpuclockid(3) gives this id. /proc would not do, as it counts in steps of 10 ms.
    cpu_clock = ~pid << 3 | 2
    cpu = partial(time.clock_gettime, cpu_clock)
    time.sleep(3)  # Its start-up is not rest.
    seconds = bench.scaled(60)
    before = cpu()
    time.sleep(seconds)
    figure(f"CPU over {seconds} s, of one core", (cpu() - before) / seconds * 100, "%", "<", 0.1)
    figure("resident memory", memory_mb(pid, "Rss"), "MB", "<", most_mb)
    figure("of which not backed by files", memory_mb(pid, "Anonymous"), "MB")
