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
BYTES_PER_SECOND = 90e6  # Each connection gets this speed, unless a measure asks for another.


class Launch(NamedTuple):
    has_termination_hook: bool
    bytes_per_second: float


class Heard(NamedTuple):
    signals: list
    last_signal: float  # It is a wall time, as from time.time().
    calls: Counter  # Calls are counted both by service and by action.
    cpu: float


class StandIn:
    def __init__(self, folder):
        context = multiprocessing.get_context("spawn")
        self._pipe, servers_pipe = context.Pipe()
        self._process = context.Process(target=_serve, args=(servers_pipe, folder), daemon=True)
        self._process.start()
        servers_pipe.close()

    @contextmanager
    def fresh_instance(self, launch):
        """Make an instance, in a group and a stack that both wait. Yield its environment, and keys for the peers."""
        self._pipe.send(launch)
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
    while True:
        launch = pipe.recv()
        with SimulatedAws(s3_folder=folder) as aws:
            _set_up(aws, launch)
            cpu_at_start = time.process_time()
            pipe.send((aws.environment(), aws.user_credentials))
            while pipe.recv() == "report":
                pipe.send(_heard_by(aws, cpu_at_start))


def _set_up(aws, launch):
    aws.s3.latency = LATENCY
    aws.s3.bytes_per_second = launch.bytes_per_second
    aws.s3.public.add(BUCKET)  # The calibration's bare client signs nothing.
    aws.add_stack(STACK, RESOURCE)

    hooks = [Hook(HOOK, heartbeat_timeout=300)]
    if launch.has_termination_hook:
        hooks.append(Hook("bootstrap-drain", "terminate"))
    aws.add_group(GROUP, hooks)


def _heard_by(aws, cpu_at_start):
    hook_results = [result for _, result in aws.group.results]
    signal_times = [event.time for event in aws.events if event.text.startswith(("CONTINUE", "SUCCESS"))]
    calls = Counter()
    for call in aws.calls:
        calls.update([call.service, call.action])

    return Heard(
        signals=hook_results + aws.stack.signals,
        last_signal=max(signal_times, default=0),
        calls=calls,
        cpu=time.process_time() - cpu_at_start,
    )
