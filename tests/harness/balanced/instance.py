"""One instance of the fleet: its view of AWS, the installed agent, and the config that runs the server."""

import socket
import sys
from pathlib import Path

from agent.tools.simulator import SimulatedAws
from harness import Host

SERVER = Path(__file__).with_name("server.py")


def release(name, **settings):
    """Return a config. It has no word about the balancer, and stops the server with no care for open requests."""
    start = f'"{sys.executable}" -I -S "{SERVER}" "$PORT" {name} & echo $! >"$WORK/pid"'
    variables = {"NAME": "{{ instance.id }}", "PORT": "{{ tag('Port') }}"}
    return {
        "steps": [{"run": start, "env": variables}, {"wait": "tcp://127.0.0.1:{{ tag('Port') }}"}],
        "on_terminate": [{"run": 'kill "$(cat "$WORK/pid")" && touch "$WORK/stopped"'}],
        **settings,
    }


class Instance:
    def __init__(self, instance_id, directory, cleanup):
        self.id = instance_id
        reservation = cleanup.enter_context(socket.socket())
        reservation.bind(("127.0.0.1", 0))
        # This comes after the bind, which could otherwise pick a port that another instance has.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self.port = reservation.getsockname()[1]

        self.aws = cleanup.enter_context(SimulatedAws())
        self.aws.instance.tags["Port"] = str(self.port)
        self.host = cleanup.enter_context(Host(directory, self.aws.environment()))
        # These files are how the test and the server speak. See server.py.
        self.cold = self.host.work / "cold"
        self.hold = self.host.work / "hold"
        self.holding = self.host.work / "holding"
        self.stopped = self.host.work / "stopped"

    @property
    def signals(self):
        return self.aws.stack.signals

    def expect_calls(self, action, count):
        """Return a test of whether so many more of these calls were answered. An agent that asks again is waiting."""
        start = len(self.aws.calls)

        def has_called():
            answered = [call for call in self.aws.calls[start:] if call.action == action and call.status]
            return len(answered) >= count

        return has_called

    def has_drained(self):
        drain = self.host.published()["phases"].get("on_terminate")
        return drain is not None and drain["state"] != "running"
