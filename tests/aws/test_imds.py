"""IMDS and the credentials that come from it."""

import socket

import pytest
from harness import Host, until

from agent.aws import imds
from agent.tools.simulator import Fault, SimulatedAws

WRITE_ID = """
    steps:
      - {file: WORK/id, content: "{{ instance.id }} {{ imds('instance-type') }} {{ imds('nope', default='-') }}"}
"""


def test_the_default_addresses(monkeypatch):
    monkeypatch.delenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", raising=False)
    monkeypatch.delenv("AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE", raising=False)
    assert imds.endpoint() == "http://169.254.169.254"
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE", "IPv6")
    assert imds.endpoint() == "http://[fd00:ec2::254]"


def test_passing_faults_are_ridden_out_and_no_error_page_becomes_a_value(host, fleet):
    for kind in ("reset", "throttle", "error"):
        fleet.inject(Fault(kind, "imds", "token", times=1))
    for kind in ("unauthorized", "short_body", "hang", "error"):
        fleet.inject(Fault(kind, "imds", "meta-data/instance-type", times=1))

    host.succeed(WRITE_ID)

    assert host.lines("id") == [f"{fleet.instance.id} {fleet.instance.type} -"]
    assert fleet.stack.signals == ["SUCCESS"]


def test_imds_is_never_asked_through_a_proxy_even_after_a_fault(host, fleet):
    fleet.inject(Fault("reset", "imds", "token", times=1))
    # The rest of AWS goes by another name, so that no_proxy exempts it and not IMDS.
    host.env.update(AWS_ENDPOINT_URL=fleet.url.replace("127.0.0.1", "localhost"), no_proxy="localhost")
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        proxy.setblocking(False)
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        host.succeed(WRITE_ID, env={"http_proxy": address, "HTTP_PROXY": address, "ALL_PROXY": address})
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert host.lines("id") == [f"{fleet.instance.id} {fleet.instance.type} -"]
    assert fleet.stack.signals == ["SUCCESS"]


def test_imds_over_ipv6(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with SimulatedAws(host="::1") as aws, Host(tmp_path, aws.environment()) as host:
        aws.add_stack()
        aws.instance.role = None  # Now the signal rests wholly on what IMDS says of the instance.
        host.succeed(WRITE_ID, env={"AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE": "IPv6"})
        assert aws.stack.signals == ["SUCCESS"]


def test_steps_do_not_wait_for_a_late_imds(host, fleet):
    fleet.inject(Fault("reset", "imds"))
    runner = host.start("steps: [{run: touch $WORK/ran}]")
    host.wait_for_file("ran")
    fleet.clear_faults()
    assert runner.wait() == 0
    assert fleet.stack.signals == ["SUCCESS"]


def test_an_imds_that_is_turned_off_is_a_failure_that_the_wait_handle_still_hears(host, aws):
    aws.inject(Fault("deny", "imds"))
    assert host.fail("steps: []", "--wait-handle", aws.wait_handle())["code"] == "imds_unreachable"
    assert [body["Status"] for body in aws.wait_handle_signals] == ["FAILURE"]


def test_late_credentials_are_waited_for(host, fleet):
    fleet.s3.put("b", "k", b"data")
    fleet.inject(Fault("absent", "imds", "*security-credentials*", times=8))

    host.succeed("steps: [{fetch: s3://b/k, to: WORK/k}]")

    assert host.lines("k") == ["data"]


def test_expired_credentials_are_replaced(host, fleet):
    fleet.s3.put("b", "k", b"data")
    runner = host.start("steps: [{fetch: s3://b/k, to: WORK/k}, {wait: WORK/go}]")
    host.wait_for_file("k")
    fleet.instance.expire_credentials()
    (host.work / "go").touch()
    assert runner.wait() == 0
    until(lambda: fleet.group.results == [("bootstrap-launch", "CONTINUE")])


def test_credentials_are_refreshed_before_they_expire(host, fleet):
    fleet.instance.rotate_credentials(lifetime=200)
    runner = host.start("steps: [{wait: WORK/go}]")
    until(lambda: "hooks" in host.found())
    saved = (host.runtime / "credentials.json").read_text()
    fleet.instance.rotate_credentials()
    runner.kill()
    until(lambda: fleet.group.results)
    assert (host.runtime / "credentials.json").read_text() != saved
    errors = [call.error for call in fleet.calls if call.error]
    assert not any("Expired" in error for error in errors)
