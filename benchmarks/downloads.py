"""The measures of large downloads. The peers here only download and sync, while the agent also has to signal."""

from functools import partial
from statistics import median

from . import minio, peers
from .races import AGENT, race
from .report import figure, peak_memory
from .trial import USUAL_LINK, Link
from .workloads import MIB, prefix_workload, workload

# Each connection is so slow that the cores can fill a hundred, as a large instance's can at S3's own speed.
WIDE_LINK = Link(bytes_per_second=10e6)


def large(bench):
    """one 1 GiB object with its sha256"""
    work = workload(large_mib=bench.scaled(1024))
    lines = peers.s5cmd_cp(work, "-p 8 -c 16")
    _race(bench, work, "s5cmd cp -p 8 -c 16, sha256sum", lines)


def wide_prefix(bench):
    """a prefix of 12 objects of 100 MiB, at 10 MB/s a connection"""
    work = prefix_workload(objects=12, mib_each=bench.scaled(100))
    lines = peers.s5cmd_cp(work, "-p 8 -c 8")
    _race(bench, work, "s5cmd cp -p 8 -c 8", lines, WIDE_LINK)


def wide_object(bench):
    """one 1 GiB object, at 10 MB/s a connection"""
    work = workload(large_mib=bench.scaled(1024))._replace(checks_digest=False)
    lines = peers.s5cmd_cp(work, "-p 8 -c 64")
    _race(bench, work, "s5cmd cp -p 8 -c 64", lines, WIDE_LINK)


def archive(bench):
    """a tar.gz of 30,000 files, extracted"""
    work = workload(members=bench.scaled(30_000))
    _race(bench, work, "s5cmd cat | tar", peers.s5cmd_into_tar(work))


def tls(bench):
    """the CPU for one 2 GiB object, from MinIO over TLS"""
    mib = bench.scaled(2048)
    work = workload(large_mib=mib)._replace(checks_digest=False)
    tiny_work = workload(objects=1)
    rival = "s5cmd cp -p 8 -c 8"
    with minio.serving(work, tiny_work) as link:
        samples = _race(bench, work, rival, peers.s5cmd_cp(work, "-p 8 -c 8"), link)
        tiny_samples = bench.interleave({AGENT: partial(bench.agent, tiny_work, link)})

    agent_cpu = _median_cpu(samples[AGENT])
    start_up_cpu = _median_cpu(tiny_samples[AGENT])
    download_cpu = agent_cpu - start_up_cpu
    figure("the agent's CPU for a boot that fetches 8 KB", start_up_cpu, "s")
    figure("without that, a second of its CPU brings", mib * MIB / 1e6 / download_cpu, "MB")
    if rival in samples:
        rival_cpu = _median_cpu(samples[rival])
        figure("CPU, agent / s5cmd", agent_cpu / rival_cpu, "x")
        figure("the same, without that boot's", download_cpu / rival_cpu, "x")


def _race(bench, work, rival, lines, link=USUAL_LINK):
    take_turn = partial(bench.peer, peers.script(lines), work, link, signals=[])
    samples = race(bench, work, {rival: take_turn}, link)
    peak_memory("the agent's peak memory", samples[AGENT])
    return samples


def _median_cpu(turns):
    return median(turn.cpu for turn in turns)
