"""The `wait` kind passes only when the thing is up, and trusted."""

import contextlib
import http.server
import socket
import ssl
import threading

import pytest
import trustme

# A wait that must fail has this long. Its first answer has to come by then, even on a slow machine.
GIVES_UP = {"timeout": 5, "ignore_errors": True, "needs": []}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/health":
            self.send_response(self.server.health_statuses.pop(0))
        elif self.path == "/gone":
            self.send_response(404)
        else:
            self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(tls=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def host(new_host):
    return new_host()


@pytest.fixture(scope="module")
def plain_server():
    with serving() as server:
        server.health_statuses = [503, 302, 204]
        yield server


@pytest.fixture(scope="module")
def private_url(host):
    """A server whose certificate is signed by ca.pem, which the system does not trust."""
    authority = trustme.CA()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(host.work / "ca.pem")
    trustme.CA().cert_pem.write_to_path(host.work / "other.pem")
    with serving(tls) as server:
        yield f"https://127.0.0.1:{server.server_port}/"


@pytest.fixture(scope="module")
def steps(host, plain_server, private_url):
    """The steps of one run, by name. Its proxy is dead, so a probe of loopback must go around it."""
    address = f"127.0.0.1:{plain_server.server_port}"
    passes_third_time = "echo x >> $WORK/$NAME; test $(wc -l < $WORK/$NAME) = 3"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        waits = [
            {"name": "health", "wait": f"http://{address}/health"},
            {"name": "open port", "wait": f"tcp://{address}"},
            {"name": "command", "wait": {"run": passes_third_time}, "env": {"NAME": "probes"}, "every": 0.01},
            {"name": "own ca", "wait": private_url, "ca": "WORK/ca.pem"},
            {"name": "insecure", "wait": private_url, "insecure": True},
            {"name": "gone", "wait": f"http://{address}/gone", **GIVES_UP},
            {"name": "closed port", "wait": f"tcp://127.0.0.1:{closed.getsockname()[1]}", **GIVES_UP},
            {"name": "system ca", "wait": private_url, **GIVES_UP},
            {"name": "other ca", "wait": private_url, "ca": "WORK/other.pem", **GIVES_UP},
        ]
        return host.succeed({"env": {"http_proxy": "http://127.0.0.1:9"}, "steps": waits})


def test_a_url_is_asked_until_it_answers_2xx(steps, plain_server):
    assert steps["health"]["state"] == "succeeded"
    assert plain_server.health_statuses == []


def test_a_command_is_run_until_it_exits_0(steps, host):
    assert steps["command"]["state"] == "succeeded"
    assert len(host.lines("probes")) == 3


def test_an_open_port_passes(steps):
    assert steps["open port"]["state"] == "succeeded"


def test_a_closed_port_fails(steps):
    assert steps["closed port"]["state"] == "failed"
    assert "refused" in steps["closed port"]["reason"]["message"]


def test_a_timeout_gives_the_last_answer(steps):
    assert steps["gone"]["state"] == "failed"
    assert steps["gone"]["reason"]["message"] == "timed out after 5s: the last answer was: HTTP 404"


@pytest.mark.parametrize(
    ("name", "state"),
    [("own ca", "succeeded"), ("insecure", "succeeded"), ("system ca", "failed"), ("other ca", "failed")],
)
def test_https_passes_only_if_the_certificate_is_trusted(steps, name, state):
    assert steps[name]["state"] == state
