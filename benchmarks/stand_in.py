"""The simulated AWS in a process of its own, so that it shares no interpreter lock with what is measured."""

import multiprocessing
import time
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

from agent.tools.simulator import Hook, SimulatedAws

BUCKET = "bench"
STACK = "web"
RESOURCE = "Group"
GROUP = "web-group"
HOOK = "bootstrap-launch"
LATENCY = 0.020
BYTES_PER_SECOND = 90e6


class Heard(NamedTuple):
    signals: list
    last_signal: float  # It is a wall time, as from time.time().
    calls: Counter  # Calls are counted both by service and by action.
    cpu: float


class StandIn:
    def __init__(self, folder):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, folder), daemon=True)
        self._process.start()
        theirs.close()

    @contextmanager
    def fresh_instance(self, drains):
        """Make an instance, in a group and a stack that both wait. Yield its environment, and keys for the peers."""
        self._pipe.send("with a termination hook" if drains else "plain")
        try:
            yield self._pipe.recv()
        finally:
            self._pipe.send("end")

    def heard(self):
        self._pipe.send("report")
        return self._pipe.recv()

    def close(self):
        self._process.kill()
        self._process.join()


def _serve(pipe, folder):
    while launch := pipe.recv():
        draining = [Hook("bootstrap-drain", "terminate")] if launch == "with a termination hook" else []
        with SimulatedAws(s3_folder=folder) as aws:
            aws.s3.latency = LATENCY
            aws.s3.bytes_per_second = BYTES_PER_SECOND
            aws.s3.public.add(BUCKET)  # The calibration's bare client signs nothing.
            aws.add_stack(STACK, RESOURCE)
            aws.add_group(GROUP, [Hook(HOOK, heartbeat_timeout=300), *draining])
            began = time.process_time()
            pipe.send((aws.environment(), aws.user_credentials))
            while pipe.recv() == "report":
                pipe.send(_heard_by(aws, began))


def _heard_by(aws, cpu_at_start):
    signals = [result for _, result in aws.group.results] + aws.stack.signals
    times = [event.time for event in aws.events if event.text.startswith(("CONTINUE", "SUCCESS"))]
    calls = Counter()
    for call in aws.calls:
        calls.update([call.service, call.action])
    return Heard(signals, max(times, default=0), calls, time.process_time() - cpu_at_start)
