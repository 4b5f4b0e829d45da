"""The measures of time. Each measure's docstring is printed as its heading."""

import sys
from functools import partial

from . import peers
from .report import figure, times
from .trial import timed
from .workloads import workload


def reference(bench):
    """40 small objects, 256 MiB with a sha256, a 2,000-file archive, 10 commands, both signals"""
    work = workload(bench.scaled(40), bench.scaled(256), bench.scaled(2000), bench.scaled(10))
    rivals = [
        ("s5cmd run", peers.s5cmd_run, 0.5),
        ("aws s3 cp --recursive", peers.aws_recursive, 0.67),
        ("aws s3 cp, a file each", peers.aws_each, 0.067),
    ]
    turns = [(name, partial(bench.peer, peers.script(work, how), work.files), goal) for name, how, goal in rivals]
    _race(bench, work, turns)


def large(bench):
    """one 1 GiB object with its sha256; only the agent has to signal"""
    work = workload(large_mib=bench.scaled(1024))
    turn = partial(bench.peer, peers.script(work, peers.s5cmd_cp, signals=False), work.files, [])
    _race(bench, work, [("s5cmd cp, sha256sum", turn, 1)])


def one_step(bench):
    """one command and both signals, beside a script that sends the same two with the AWS CLI"""
    work = workload(commands=1)
    turn = partial(bench.peer, peers.script(work, peers.no_download), work.files)
    _race(bench, work, [("a script with two aws calls", turn, 0.7)])


def status(bench):
    """`status` after a boot of 52 steps, beside an interpreter that does nothing"""
    with bench.instance() as host:
        timed(host, "run", host.config(workload(commands=52).config()))
        host.kill_everything()
        contenders = {
            "status": partial(timed, host, "status"),
            "python -c pass": partial(timed, host, "-c", "pass", program=[sys.executable]),
        }
        medians = times(bench.interleave(contenders, repeats=bench.scaled(10)))
    figure("status / python", medians["status"] / medians["python -c pass"], "x", "<=", 4)


def scaling(bench):
    """ten times the steps, and ten times the objects"""
    few = bench.scaled(100)
    for kind in ("commands", "objects"):
        contenders = {}
        for count in (few, few * 10):
            work = workload(commands=count) if kind == "commands" else workload(objects=count)
            contenders[f"{count} {kind}"] = partial(bench.agent, work)
        short, long = times(bench.interleave(contenders)).values()
        figure(f"ten times the {kind}", long / short, "x", "<=", 11)


def _race(bench, work, rivals):
    """Each rival is a name, a function that takes one turn, and the target for the agent's share of its time."""
    rivals = rivals[: bench.peer_count]
    contenders = {"agent": partial(bench.agent, work)}
    for name, turn, _ in rivals:
        contenders[name] = turn

    medians = times(bench.interleave(contenders))
    for name, _, target in rivals:
        figure(f"agent / {name}", medians["agent"] / medians[name], "x", "<=", target)
