"""Shows that the stand-in gives what it promises, to a client that does nothing with the bytes."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from urllib.parse import urlsplit

from .report import figure, spread
from .stand_in import BYTES_PER_SECOND, LATENCY
from .trial import Unfair
from .workloads import LARGE, MIB, workload

CONNECTION_COUNTS = (1, 16)


def stand_in(bench):
    """the simulated S3's own speed, as a share of 20 ms a request and 90 MB/s a connection"""
    work = workload(objects=1, large_mib=bench.scaled(64))
    with bench.instance() as host:
        address = urlsplit(host.env["AWS_ENDPOINT_URL"]).netloc
        folder = work.source.removeprefix("s3:/")
        for connections in CONNECTION_COUNTS:
            _measure(bench, "8 KB", address, folder + work.keys[0], requests=20, connections=connections)
        for connections in CONNECTION_COUNTS:
            _measure(bench, "large", address, folder + LARGE, requests=1, connections=connections)


def _measure(bench, label, address, path, requests, connections):
    read = partial(_read, address, path, requests)
    before = bench.stand_in.heard()
    samples = bench.interleave({label: partial(_side_by_side, read, connections)})
    after = bench.stand_in.heard()

    turns = samples[label]
    durations = [seconds for seconds, _ in turns]
    seconds = spread(f"{label}, {connections} at once", durations, "s")
    _, bytes_per_connection = turns[0]
    ideal = requests * LATENCY + bytes_per_connection / BYTES_PER_SECOND
    figure("  share of the promised speed", ideal / seconds, "x")

    served = after.calls["GetObject"] - before.calls["GetObject"]
    cpu = after.cpu - before.cpu
    if path.endswith(LARGE):
        served_mb = served * bytes_per_connection / requests / 1e6
        figure("  what one core could serve", served_mb / cpu, "MB/s")
    else:
        figure("  what one core could serve", served / cpu, "/s")


def _side_by_side(read, connections):
    """Return the seconds that all connections took, and the bytes that one of them read."""
    began = time.perf_counter()
    with ThreadPoolExecutor(connections) as pool:
        futures = [pool.submit(read) for _ in range(connections)]
        sizes = [future.result() for future in futures]
    return time.perf_counter() - began, sizes[0]


def _read(address, path, requests):
    size = 0
    buffer = bytearray(MIB)
    with closing(HTTPConnection(address)) as connection:
        for _ in range(requests):
            connection.request("GET", path)
            reply = connection.getresponse()
            if reply.status != 200:
                raise Unfair(f"the stand-in answered {reply.status} for {path}")
            while count := reply.readinto(buffer):
                size += count
    return size
