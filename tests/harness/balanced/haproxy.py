"""HAProxy on loopback, with its servers added and removed while it runs."""

import csv
import socket
import subprocess
import tempfile
from pathlib import Path

from harness import until

UNPACKED = Path(__file__).parents[3] / ".cache/haproxy"
# With no retries, a request that reaches a stopped server fails, as it does on an Application Load Balancer.
CONFIG = """
global
    nbthread 1
    maxconn 100
    max-spread-checks 100ms
    stats socket {control} level admin
defaults
    mode http
    retries 0
    timeout client 10m
    timeout connect 10m
    timeout server 10m
    timeout check 10m
frontend front
    bind fd@{listener}
    default_backend web
backend web
    balance roundrobin
    option httpchk GET /health
"""
# A server that is up is checked as seldom as AWS does by default. The others are checked often, to save time.
CHECKS = "check inter 30s fastinter 100ms downinter 100ms rise 2 fall 2"


class Haproxy:
    def __enter__(self):
        program = UNPACKED / "usr/sbin/haproxy"
        assert program.exists(), "run tests/peers/install-haproxy first"
        # The path of a socket must be short, which pytest's directories are not.
        self._directory = tempfile.TemporaryDirectory()
        self._control = Path(self._directory.name, "control")
        config = Path(self._directory.name, "haproxy.cfg")
        libraries = ":".join(map(str, UNPACKED.glob("**/lib/*-linux-gnu")))

        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
            config.write_text(CONFIG.format(control=self._control, listener=listener.fileno()))
            self._process = subprocess.Popen(
                [program, "-db", "-f", config], env={"LD_LIBRARY_PATH": libraries}, pass_fds=[listener.fileno()]
            )
        until(self._is_listening)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._directory.cleanup()

    def add(self, name, port):
        """The server gets no request until it has passed its checks."""
        assert self._ask(f"add server web/{name} 127.0.0.1:{port} {CHECKS}") == "New server registered."
        # HAProxy takes a new server for healthy, so it is marked down while it still gets nothing.
        self._set(name, "state drain")
        assert self._ask(f"enable health web/{name}") == ""
        self._set(name, "health down")
        self._set(name, "state ready")

    def drain(self, name):
        self._set(name, "state drain")

    def remove(self, name):
        self._set(name, "state maint")

    def servers(self):
        """Return each server's row of statistics, by its name."""
        table = self._ask("show stat web 4 -1").removeprefix("# ")
        return {row["svname"]: row for row in csv.DictReader(table.splitlines())}

    def _is_listening(self):
        assert self._process.poll() is None, "HAProxy did not start"
        try:
            return self._ask("show info")
        except (FileNotFoundError, ConnectionRefusedError):
            return False

    def _set(self, name, setting):
        assert self._ask(f"set server web/{name} {setting}") == ""

    def _ask(self, command):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(self._control))
            connection.sendall(f"{command}\n".encode())
            with connection.makefile() as reply:
                return reply.read().strip()
