"""What boto3's clients are given: the judgement of a refusal, the system's trust, and little to load."""

import ssl
import subprocess
import sys

import pytest
import trustme
from harness import Host
from relay import Relay

from agent.aws import http
from agent.aws.refusals import refusal_error
from agent.deadline import Deadline
from agent.errors import AgentError, Throttled, Transient
from agent.tools.simulator import Hook, SimulatedAws
from agent.tools.simulator.server import Reply


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    """The modules that a small boot loads, in order."""
    config = "steps: [{run: 'true'}, {edit: WORK/a.json, merge: {a: 1}}]"
    with SimulatedAws() as aws, Host(tmp_path_factory.mktemp("imports"), aws.environment()) as host:
        aws.add_stack()
        aws.add_group(hooks=[Hook("bootstrap-launch")])
        result = host.run(config, "--wait-handle", aws.wait_handle(), env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.code == 0, result.output
    assert "Warning" not in result.stderr, result.output
    return [line.split()[-1] for line in result.stderr.splitlines() if line.startswith("import time:")]


def test_a_boot_loads_only_what_it_uses(imported):
    assert "agent.provision.json_edit" in imported
    assert "jinja2" not in imported
    assert "tarfile" not in imported
    unused = ("ruamel", "agent.aws.operations", "agent.aws.any_call", "agent.aws.claims", "agent.config.cautions")
    assert [name for name in imported if name.startswith(unused)] == []


def test_a_boot_loads_nothing_slow_before_its_guard(imported):
    assert imported.index("agent.run.ownership") < imported.index("requests")


def test_the_watchers_modules_load_neither_boto3_nor_the_config():
    program = "import sys, agent.cli.run, agent.run.slow_parts, agent.watch.resume; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-I", "-c", program], text=True).split()

    assert "agent.watch.watcher" in modules
    assert {"boto3", "botocore", "jinja2", "agent.config.loader"}.isdisjoint(modules)


def test_only_a_step_gets_the_whole_of_ec2s_model(connection):
    def operations(*, for_steps):
        return connection.clients(for_steps=for_steps).get("ec2", "eu-west-1").meta.service_model.operation_names

    assert operations(for_steps=False) == ["DescribeTags"]
    assert "CreateTags" in operations(for_steps=True)


@pytest.mark.parametrize(
    ("service", "operation", "answer", "kind"),
    [
        ("route53", "ChangeResourceRecordSets", "PriorRequestNotComplete", Throttled),
        ("sqs", "SendMessage", "RequestThrottled", Throttled),
        ("sqs", "SendMessage", "ProvisionedThroughputExceededException", Throttled),
        ("sqs", "SendMessage", "RequestTimeoutException", Transient),
        ("sqs", "SendMessage", "ValidationError", AgentError),
        # Only the service's model says that this one passes.
        ("bedrock-runtime", "InvokeModel", "ModelNotReadyException", Transient),
    ],
)
def test_botocore_says_which_refusals_pass(connection, service, operation, answer, kind):
    model = connection.clients().get(service, "eu-west-1").meta.service_model.operation_model(operation)
    assert type(refusal_error("a call", 400, answer, "", model)) is kind


@pytest.mark.parametrize("file_name", ["cert.pem", "5ed36f99.0"], ids=["one file", "hashed names"])
def test_the_systems_roots_are_trusted(aws, connection, tmp_path, monkeypatch, file_name):
    authority = trustme.CA()
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.cert_pem.write_to_path(tmp_path / file_name)
    paths = ssl.get_default_verify_paths()._replace(openssl_cafile=str(tmp_path / "cert.pem"), capath=str(tmp_path))
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    for name in ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.delenv(name, raising=False)
    aws.s3.put("b", "k", b"x")
    aws.s3.public.add("b")

    with Relay(aws.port, server) as secure:
        monkeypatch.setenv("AWS_ENDPOINT_URL", secure.url)
        assert connection.call("s3", "head_object", Deadline(60), Bucket="b", Key="k")["ContentLength"] == 1
        with http.get(f"{secure.url}/b/k", Deadline(60)) as response:
            assert response.content == b"x"


def test_a_call_with_one_chance_is_not_sent_down_a_kept_connection(host, aws):
    aws.fallback = lambda *_: Reply(200, b"{}")
    send = {"aws": "ssm.SendCommand", "with": {"DocumentName": "a"}}
    with Relay(aws.port) as relay:
        steps = [{"aws": "ssm.DescribeParameters"}, send, {**send, "name": "second"}]
        host.succeed({"steps": steps}, env={"AWS_ENDPOINT_URL_SSM": relay.url})
        assert relay.connections == 3
