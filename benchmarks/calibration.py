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


def stand_in(bench):
    """the simulated S3's own speed, as a share of 20 ms a request and 90 MB/s a connection"""
    work = workload(objects=1, large_mib=bench.scaled(64))
    cases = [
        ("8 KB", work.keys[0], 20, 1),
        ("8 KB", work.keys[0], 20, 16),
        ("large", LARGE, 1, 1),
        ("large", LARGE, 1, 16),
    ]
    with bench.instance() as host:
        address = urlsplit(host.env["AWS_ENDPOINT_URL"]).netloc
        for label, key, requests, connections in cases:
            read = partial(_read, address, work.source.removeprefix("s3:/") + key, requests)
            before = bench.stand_in.heard()
            turns = bench.interleave({label: partial(_side_by_side, read, connections)})[label]
            name = f"{label}, {connections} at once"
            seconds = spread(name, [seconds for seconds, _ in turns], "s")
            ideal = requests * LATENCY + turns[0][1] / BYTES_PER_SECOND
            figure("  share of the promised speed", ideal / seconds, "x", ">=", 0.9)
            after = bench.stand_in.heard()
            served, cpu = after.calls["GetObject"] - before.calls["GetObject"], after.cpu - before.cpu
            if key == LARGE:
                figure("  what one core could serve", served * turns[0][1] / requests / cpu / 1e6, "MB/s")
            else:
                figure("  what one core could serve", served / cpu, "/s")


def _side_by_side(read, connections):
    began = time.perf_counter()
    with ThreadPoolExecutor(connections) as pool:
        sizes = [future.result() for future in [pool.submit(read) for _ in range(connections)]]
    return time.perf_counter() - began, sizes[0]


def _read(address, path, requests):
    size, buffer = 0, bytearray(MIB)
    with closing(HTTPConnection(address)) as connection:
        for _ in range(requests):
            connection.request("GET", path)
            reply = connection.getresponse()
            if reply.status != 200:
                raise Unfair(f"the stand-in answered {reply.status} for {path}")
            while count := reply.readinto(buffer):
                size += count
    return size
