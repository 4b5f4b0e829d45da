"""The simulated AWS in a process of its own, so that it shares no interpreter lock with what is measured."""

import multiprocessing
import time
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

from agent.tools.simulator import Hook, SimulatedAws

BUCKET, STACK, RESOURCE, GROUP, HOOK = "bench", "web", "Group", "web-group", "bootstrap-launch"
LATENCY = 0.020
BYTES_PER_SECOND = 90e6


class Heard(NamedTuple):
    signals: list
    last_signal: float  # as time.time()
    calls: Counter  # by service, and by action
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
        """A new instance, in a group and a stack that both wait. Gives its environment, and keys for the peers."""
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
            aws.s3.latency, aws.s3.bytes_per_second = LATENCY, BYTES_PER_SECOND
            aws.s3.public.add(BUCKET)  # for the calibration's bare client
            aws.add_stack(STACK, RESOURCE)
            aws.add_group(GROUP, [Hook(HOOK, heartbeat_timeout=300), *draining])
            began = time.process_time()
            pipe.send((aws.environment(), aws.user_credentials))
            while pipe.recv() == "report":
                signals = [result for _, result in aws.group.results] + aws.stack.signals
                times = [event.time for event in aws.events if event.text.startswith(("CONTINUE", "SUCCESS"))]
                calls = Counter(name for call in aws.calls for name in (call.service, call.action))
                pipe.send(Heard(signals, max(times, default=0), calls, time.process_time() - began))
