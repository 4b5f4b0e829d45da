"""A deadline reaches the socket. No test measures time: a call that ignored its deadline would succeed, or hang."""

import contextlib
import os
import socket
import sys
import textwrap
import threading

import pytest
import trustme
from relay import Relay

from agent.aws import http, imds, sockets
from agent.deadline import Deadline
from agent.errors import AgentError, Stopped, Transient
from agent.tools.simulator import Fault

STALLS = ("hang", "drip", "drip_body")
CALLED_OFF = Stopped("terminated", "called off")


@pytest.fixture
def only_the_deadline(monkeypatch):
    """Puts every other bound out of reach."""
    monkeypatch.setattr(http, "READ_SECONDS", 3600)
    monkeypatch.setattr(imds, "ATTEMPT_SECONDS", 3600)
    monkeypatch.setattr(sockets, "CONNECT_SECONDS", 3600)


def soon_cancelled():
    deadline = Deadline()
    threading.Timer(0.2, deadline.cancel, [CALLED_OFF]).start()
    return deadline


def get(url, deadline):
    with http.request("GET", url, deadline, read_seconds=3600) as response:
        return http.read_body(response, deadline, 1 << 20)


def calls(aws, connection, url):
    """One of each sort, by the service that it reaches."""
    aws.parameters.put("/p", "value")
    aws.s3.put("b", "k", b"x" * 1000)

    def read_object(deadline):
        from agent.aws.refusals import translated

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
        aws.on_call = lambda *_, deadline=deadline: threading.Timer(0.1, deadline.cancel, [CALLED_OFF]).start()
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
    every = [call for _, call in calls(aws, connection, aws.url)]
    for call in [*every, lambda deadline: connection.imds.text("instance-id", deadline)]:
        assert call(Deadline())
        before = len(aws.calls)
        with pytest.raises(Transient):
            call(Deadline(0))
        assert call(Deadline())
        assert len(aws.calls) == before + 1


def test_a_lookup_a_connection_a_tunnel_and_a_handshake_end_too(connection, only_the_deadline, monkeypatch):
    def assert_given_up(url):
        for deadline in (soon_cancelled, lambda: Deadline(0.2)):
            with pytest.raises(Transient, match="timed out"):
                get(url, deadline())

    with socket.create_server(("127.0.0.1", 0)) as mute, socket.create_server(("127.0.0.1", 0), backlog=0) as full:
        assert_given_up(f"https://127.0.0.1:{mute.getsockname()[1]}")
        with socket.create_connection(full.getsockname()):  # the kernel now drops what else comes
            assert_given_up(f"http://127.0.0.1:{full.getsockname()[1]}")
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{mute.getsockname()[1]}")
        assert_given_up("https://127.0.0.1:9")
    with contextlib.ExitStack() as stack:
        over = threading.Event()
        stack.callback(over.set)
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: over.wait())
        assert_given_up("http://localhost:9")


def test_a_certificate_must_be_trusted_and_name_the_server_and_the_proxy(aws, connection, tls, monkeypatch):
    with Relay(aws.port, tls) as secure, Relay(aws.port, tls, proxy=True) as proxy:
        misnamed = secure.url.replace("127.0.0.1", "localhost")
        monkeypatch.setenv("AWS_ENDPOINT_URL", misnamed)
        with pytest.raises(AgentError, match=r"match"):
            connection.call("ssm", "get_parameter", Deadline(), Name="/p")
        monkeypatch.setenv("https_proxy", proxy.url.replace("127.0.0.1", "localhost"))
        with pytest.raises(AgentError, match=r"match"):
            get(secure.url, Deadline())
        monkeypatch.delenv("https_proxy")
        trustme.CA().cert_pem.write_to_path(os.environ["AWS_CA_BUNDLE"])
        with pytest.raises(AgentError) as caught:
            get(secure.url, Deadline())
        assert (type(caught.value), "AWS_CA_BUNDLE" in caught.value.hint) == (AgentError, True)


@pytest.mark.parametrize("kind", [*STALLS, "short_body"])
def test_a_patient_call_gives_up_a_bad_reply_and_asks_again(aws, connection, monkeypatch, kind):
    monkeypatch.setattr(http, "READ_SECONDS", 0.5)
    monkeypatch.setattr(sockets, "CONNECT_SECONDS", 0.5)
    aws.parameters.put("/p", "x" * 3000)
    aws.inject(Fault(kind, "ssm", times=1, delay=0.1))
    assert connection.call_patiently("ssm", "get_parameter", Deadline(), Name="/p")["Parameter"]["Value"] == "x" * 3000
    assert [call.fault for call in aws.calls if call.service == "ssm"][:2] == [kind, None]


def test_a_signal_needs_no_thread_and_no_import(host, fleet, tls, tmp_path):
    script = """
        import os, sys, threading
        from agent.aws.cloudformation import call_as_instance
        from agent.aws.connection import Aws
        from agent.deadline import Deadline

        def refuse(*_):
            raise RuntimeError("can't start new thread")

        aws, deadline = Aws(None), Deadline(60)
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
