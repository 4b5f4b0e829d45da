"""A deadline reaches the socket. No test measures time: a call that ignored its deadline would succeed, or hang."""

import os
import socket
import sys
import textwrap
import threading

import pytest
import trustme
from relay import Relay

from agent.aws import http, imds, sockets
from agent.aws.refusals import translated
from agent.deadline import Deadline
from agent.errors import AgentError, Stopped, Transient
from agent.tools.simulator import Fault

STALLS = ("hang", "drip", "drip_body")
CALLED_OFF = Stopped("terminated", "called off")


@pytest.fixture
def only_the_deadline(monkeypatch):
    """Put every other bound out of reach."""
    monkeypatch.setattr(http, "READ_SECONDS", 3600)
    monkeypatch.setattr(imds, "ATTEMPT_SECONDS", 3600)
    monkeypatch.setattr(sockets, "CONNECT_SECONDS", 3600)


def cancel_soon(deadline):
    threading.Timer(0.1, deadline.cancel, [CALLED_OFF]).start()


def get(url, deadline):
    with http.request("GET", url, deadline, read_seconds=3600) as response:
        return http.read_body(response, deadline, 1 << 20)


def calls(aws, connection, url):
    """Return a call of each sort, with the service that it reaches."""
    aws.parameters.put("/p", "value")
    aws.s3.put("b", "k", b"x" * 1000)

    def read_object(deadline):
        body = connection.call("s3", "get_object", deadline, Bucket="b", Key="k")["Body"]
        with translated("the body"):
            return body.read()

    return [
        ("ssm", lambda deadline: connection.call("ssm", "get_parameter", deadline, Name="/p")),
        ("s3", read_object),
        ("s3", lambda deadline: get(f"{url}/b/k", deadline)),
    ]


def assert_each_stall_is_given_up(aws, service, call):
    for kind in STALLS:
        assert call(Deadline())
        deadline = Deadline()
        fault = aws.inject(Fault(kind, service, delay=0.03))
        aws.on_call = lambda *_, deadline=deadline: cancel_soon(deadline)
        with pytest.raises(Transient, match="timed out"):
            call(deadline)
        assert fault.hits == 1
        aws.on_call = None
        aws.clear_faults()


@pytest.mark.parametrize(
    ("scheme", "proxy"), [("http", None), ("https", None), ("http", "http"), ("https", "http"), ("https", "https")]
)
def test_a_cancelled_call_ends_however_the_reply_stalls(
    aws, connection, tls, only_the_deadline, monkeypatch, scheme, proxy
):
    with Relay(aws.port, tls) as secure, Relay(aws.port, tls if proxy == "https" else None, proxy=True) as between:
        url = secure.url if scheme == "https" else aws.url
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        if proxy:
            monkeypatch.setenv(f"{scheme}_proxy", between.url)
        for service, call in calls(aws, connection, url):
            between.connections = 0
            assert_each_stall_is_given_up(aws, service, call)
            assert bool(between.connections) == bool(proxy)


def test_a_cancelled_read_of_imds_ends(aws, connection, only_the_deadline):
    path = "dynamic/instance-identity/document"
    assert_each_stall_is_given_up(aws, "imds", lambda deadline: connection.imds.get(path, deadline))


def test_nothing_is_sent_late_even_on_a_connection_that_is_open(aws, connection):
    every_call = [call for _, call in calls(aws, connection, aws.url)]
    every_call.append(lambda deadline: connection.imds.text("instance-id", deadline))
    for call in every_call:
        assert call(Deadline())
        before = len(aws.calls)
        with pytest.raises(Transient):
            call(Deadline(0))
        assert call(Deadline())
        assert len(aws.calls) == before + 1


def assert_ends_with_its_deadline(url):
    cancelled = Deadline()
    cancel_soon(cancelled)
    with pytest.raises(Transient, match="timed out"):
        get(url, cancelled)
    with pytest.raises(Transient, match="timed out"):
        get(url, Deadline(0.2))


@pytest.fixture
def silent_port():
    """A port that takes connections, and never says anything."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


def test_a_stalled_handshake_ends(connection, only_the_deadline, silent_port):
    assert_ends_with_its_deadline(f"https://127.0.0.1:{silent_port}")


def test_a_stalled_tunnel_ends(connection, only_the_deadline, silent_port, monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{silent_port}")
    assert_ends_with_its_deadline("https://127.0.0.1:9")


def test_a_stalled_connect_ends(connection, only_the_deadline):
    # One connection fills the backlog, and the kernel then drops whatever else comes.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as server, socket.create_connection(server.getsockname()):
        assert_ends_with_its_deadline(f"http://127.0.0.1:{server.getsockname()[1]}")


def test_a_stalled_name_lookup_ends(connection, only_the_deadline, monkeypatch):
    test_is_over = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: test_is_over.wait())
    try:
        assert_ends_with_its_deadline("http://localhost:9")
    finally:
        test_is_over.set()


def test_a_certificate_must_name_the_server(aws, connection, tls, monkeypatch):
    with Relay(aws.port, tls) as secure:
        monkeypatch.setenv("AWS_ENDPOINT_URL", secure.url.replace("127.0.0.1", "localhost"))
        with pytest.raises(AgentError, match="match"):
            connection.call("ssm", "get_parameter", Deadline(), Name="/p")


def test_a_certificate_must_name_the_proxy(aws, connection, tls, monkeypatch):
    with Relay(aws.port, tls) as secure, Relay(aws.port, tls, proxy=True) as proxy:
        monkeypatch.setenv("https_proxy", proxy.url.replace("127.0.0.1", "localhost"))
        with pytest.raises(AgentError, match="match"):
            get(secure.url, Deadline())


def test_a_certificate_that_is_not_trusted_is_refused_for_good(aws, connection, tls):
    trustme.CA().cert_pem.write_to_path(os.environ["AWS_CA_BUNDLE"])
    with Relay(aws.port, tls) as secure, pytest.raises(AgentError) as caught:
        get(secure.url, Deadline())
    assert type(caught.value) is AgentError
    assert "AWS_CA_BUNDLE" in caught.value.hint


@pytest.mark.parametrize("kind", [*STALLS, "short_body"])
def test_a_patient_call_gives_up_a_bad_reply_and_asks_again(aws, connection, monkeypatch, kind):
    monkeypatch.setattr(http, "READ_SECONDS", 0.5)
    monkeypatch.setattr(sockets, "CONNECT_SECONDS", 0.5)
    aws.parameters.put("/p", "x" * 3000)
    aws.inject(Fault(kind, "ssm", times=1, delay=0.1))

    reply = connection.call_patiently("ssm", "get_parameter", Deadline(), Name="/p")

    assert reply["Parameter"]["Value"] == "x" * 3000
    faults = [call.fault for call in aws.calls if call.service == "ssm"]
    assert faults[:2] == [kind, None]


def test_a_signal_needs_no_thread_and_no_import(host, fleet, tls, tmp_path):
    script = """
        import os, sys, threading
        from agent.aws.cloudformation import call_as_instance
        from agent.aws.connection import Aws
        from agent.deadline import Deadline

        def refuse(*_):
            raise RuntimeError("can't start new thread")

        aws = Aws(None)
        deadline = Deadline(60)
        instance = aws.instance.identity(deadline).id
        aws.load_signal_clients(s3=True)
        threading.Thread.start = refuse
        sys.path[:] = [path for path in sys.path if "site-packages" not in path]
        for module in list(sys.modules.values()):
            if "site-packages" in str(getattr(module, "__file__", "")) and hasattr(module, "__path__"):
                module.__path__ = []
        aws.call("s3", "put_object", deadline, Bucket="b", Key="k", Body=b"evidence")
        aws.call("autoscaling", "describe_auto_scaling_instances", deadline, InstanceIds=[instance])
        signal = {"StackName": "web", "LogicalResourceId": "Group", "UniqueId": instance, "Status": "FAILURE"}
        os.environ["AWS_ENDPOINT_URL"] = sys.argv[1]
        call_as_instance(aws, "SignalResource", deadline, **signal)
        """
    fleet.s3.create("b")
    with Relay(fleet.port, tls) as secure:
        env = {"AWS_ENDPOINT_URL": secure.url, "AWS_CA_BUNDLE": str(tmp_path / "ca.pem")}
        by_name = fleet.url.replace("127.0.0.1", "localhost")
        result = host.agent(textwrap.dedent(script), by_name, program=(sys.executable, "-c"), env=env)
    assert result.code == 0, result.output
    sent = [(call.action, call.status) for call in fleet.calls if call.service != "imds"]
    assert sent == [("PutObject", 200), ("DescribeAutoScalingInstances", 200), ("SignalResource", 200)]
