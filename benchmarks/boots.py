"""The measures of whole boots. Each measure's docstring is printed as its heading."""

import sys
from functools import partial

from . import peers
from .races import race
from .report import figure, times
from .trial import timed
from .workloads import workload


def reference(bench):
    """40 small objects, 256 MiB with a sha256, a 2,000-file archive, 10 commands, both signals"""
    work = workload(
        objects=bench.scaled(40),
        large_mib=bench.scaled(256),
        members=bench.scaled(2000),
        commands=bench.scaled(10),
    )
    downloads = {
        "s5cmd run": peers.s5cmd_run(work),
        "aws s3 cp --recursive": peers.aws_recursive(work),
        "aws s3 cp, a file each": peers.aws_each(work),
    }
    rivals = {}
    for name, lines in downloads.items():
        script = peers.signalling_script(lines + work.commands)
        rivals[name] = partial(bench.peer, script, work)
    race(bench, work, rivals)


def one_step(bench):
    """one command and both signals, beside a script that sends the same two with the AWS CLI"""
    work = workload(commands=1)
    script = peers.signalling_script(work.commands)
    race(bench, work, {"a script with two aws calls": partial(bench.peer, script, work)})


def status(bench):
    """`status` after a boot of 52 steps, beside an interpreter that does nothing"""
    work = workload(commands=52)
    with bench.instance() as host:
        timed(host, "run", host.config(work.config()))
        host.kill_everything()
        contenders = {
            "status": partial(timed, host, "status"),
            "python -c pass": partial(timed, host, "-c", "pass", program=[sys.executable]),
        }
        samples = bench.interleave(contenders, repeats=bench.scaled(10))

    medians = times(samples)
    figure("status / python", medians["status"] / medians["python -c pass"], "x")


def scaling(bench):
    """ten times the steps, and ten times the objects"""
    few = bench.scaled(100)
    many = few * 10
    _compare_sizes(bench, "commands", workload(commands=few), workload(commands=many))
    _compare_sizes(bench, "objects", workload(objects=few), workload(objects=many))


def _compare_sizes(bench, kind, small_work, large_work):
    small_name = f"{len(small_work.files)} {kind}"
    large_name = f"{len(large_work.files)} {kind}"
    contenders = {
        small_name: partial(bench.agent, small_work),
        large_name: partial(bench.agent, large_work),
    }
    medians = times(bench.interleave(contenders))
    figure(f"ten times the {kind}", medians[large_name] / medians[small_name], "x")
