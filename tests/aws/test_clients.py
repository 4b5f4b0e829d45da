"""The quick clients do what boto3's own would, and give way to them when botocore has changed."""

import os
import sys
import textwrap

import botocore.exceptions
import pytest

from agent.aws.clients import SIGNAL_SERVICES, Clients
from agent.aws.instance import Keys
from agent.aws.query import QueryClient
from agent.aws.transport import Transport
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.tools.simulator import Fault

CALLS = {
    "autoscaling": ("describe_auto_scaling_instances", {"InstanceIds": ["i-1", "a b&c=é"]}),
    "cloudformation": ("describe_stack_resource", {"StackName": "arn:aws:web/1", "LogicalResourceId": "Group"}),
    "ec2": ("describe_tags", {"Filters": [{"Name": "resource-id", "Values": ["i-1", "i-2"]}]}),
}
REGIONS = ("us-east-1", "eu-central-2", "cn-north-1", "us-gov-west-1", "us-iso-east-1", "xx-new-9")
SETTINGS = [
    {},
    {"AWS_USE_FIPS_ENDPOINT": "True"},
    {"AWS_USE_DUALSTACK_ENDPOINT": "true", "AWS_USE_FIPS_ENDPOINT": "false"},
    {"AWS_ENDPOINT_URL": "http://127.0.0.1:9/under/", "AWS_USE_FIPS_ENDPOINT": "true"},
    {"AWS_ENDPOINT_URL": "http://127.0.0.1:9", "AWS_ENDPOINT_URL_AUTO_SCALING": "http://[::1]:8"},
    {"AWS_ENDPOINT_URL": "http://127.0.0.1:9", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true"},
    {"AWS_ENDPOINT_URL": "no scheme"},
]


class NotSent(Exception):
    pass


@pytest.fixture(scope="module")
def clients():
    return Clients(lambda: Keys("AKID", "secret", "token"))


def request_of(clients, service, region, stock):
    try:
        clients.get(service, region, stock=stock).call(*CALLS[service])
    except AgentError as error:
        return error.message
    except NotSent as caught:
        request = caught.args[0]
        headers = {name: text if isinstance(text, str) else text.decode() for name, text in request.headers.items()}
        scope = headers["Authorization"].split(",")[0].split("/")[2:]
        return (
            request.method,
            request.url,
            request.body,
            headers["Content-Type"],
            headers["X-Amz-Security-Token"],
            scope,
        )
    except botocore.exceptions.BotoCoreError:
        return "this partition has no such endpoint"


@pytest.mark.parametrize("service", SIGNAL_SERVICES)
def test_a_signal_is_the_request_that_boto3_would_make(clients, service):
    """As values only: nothing is sent."""

    def send(self, request, **event):
        raise NotSent(request)

    for settings in SETTINGS:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Transport, "send", send)
            for name in [name for name in os.environ if name.startswith("AWS_")]:
                patch.delenv(name)
            for name, value in settings.items():
                patch.setenv(name, value)
            for region in REGIONS if "AWS_ENDPOINT_URL" not in settings else REGIONS[:1]:
                quick, stock = (request_of(clients, service, region, stock) for stock in (False, True))
                assert quick == stock, (settings, region)
            if not settings:
                assert isinstance(clients.get(service, "us-east-1"), QueryClient)


def imported_by(host, config, *flags):
    result = host.run(config, *flags, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.code == 0 and "Warning" not in result.stderr, result.output
    return [line.split()[-1] for line in result.stderr.splitlines() if line.startswith("import time:")]


def test_a_boot_loads_only_what_it_uses_and_nothing_slow_before_its_guard(host, fleet):
    config = "steps: [{run: 'true'}, {edit: WORK/a.json, merge: {a: 1}}]"
    modules = imported_by(host, config, "--wait-handle", fleet.wait_handle())
    unused = {"boto3", "botocore.client", "jinja2", "tarfile", "asyncio.events", "charset_normalizer.api"}
    assert not unused & set(modules)
    others = ("ruamel", "agent.aws.operations", "agent.aws.any_call", "agent.aws.claims", "agent.config.cautions")
    assert [name for name in modules if name.startswith(others)] == []
    assert "agent.provision.json_edit" in modules
    assert modules.index("agent.run.ownership") < modules.index("requests")


def test_an_import_that_was_put_off_happens_on_its_first_use(offline):
    program = """
        from agent.cli.unused_imports import skip_unused_imports
        skip_unused_imports()
        import asyncio, importlib.util, inspect, mimetypes, structlog, sys
        assert inspect.stack() and importlib.util.find_spec("asyncio") and "asyncio.events" not in sys.modules
        from structlog.stdlib import BoundLogger
        print(asyncio.run(asyncio.sleep(0, "slept")), mimetypes.guess_type("a.png")[0], BoundLogger.__name__)
    """
    result = offline.agent("-c", textwrap.dedent(program), program=[sys.executable])
    assert result.output == "slept image/png BoundLogger\n"


# Each is a way in which a later botocore could break a quick client, and not its own.
CHANGES = {
    "its files have moved": {"query._DATA": "/nowhere", "sessions.read_model": lambda path: {}},
    "a signature is new": {
        "query.QueryClient._signed": lambda: 0,
        "sessions._SlimLoader.list_available_services": lambda: 0,
    },
    "replies look different": {"query._REFUSAL": b"{}"},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_botocore_falls_back_to_its_own_clients(fleet, connection, monkeypatch, change):
    for name, value in CHANGES[change].items():
        monkeypatch.setattr(f"agent.aws.{name}", value)
    fleet.parameters.put("/size", "3")

    found = connection.call(
        "autoscaling", "describe_auto_scaling_instances", Deadline(60), InstanceIds=[fleet.instance.id]
    )

    assert found["AutoScalingInstances"][0]["AutoScalingGroupName"] == "web-group"
    assert not isinstance(connection.clients().get("autoscaling", fleet.instance.region), QueryClient)
    assert connection.call("ssm", "get_parameter", Deadline(60), Name="/size")["Parameter"]["Value"] == "3"


def test_a_boot_needs_no_quick_client(host, fleet):
    fleet.instance.tags_in_imds = False
    fleet.parameters.put("/size", "3")
    fleet.inject(Fault("deny", "cloudformation", times=1))  # so that the role signs too
    change = "query._DATA = '/nowhere'; sessions.read_model = lambda path: {}"
    program = f"from agent.aws import query, sessions; {change}; from agent.cli.main import main; main()"
    config = "steps: [{file: WORK/size, content: \"{{ ssm('/size') }}\"}]"
    assert host.run(config, program=[sys.executable, "-c", program]).code == 0
    assert (fleet.stack.signals, fleet.group.results) == (["SUCCESS"], [("bootstrap-launch", "CONTINUE")])
    assert host.lines("size") == ["3"]
    assert "using_stock_client" in host.read_log()
