"""`attach`, and the examples that call EC2, against moto and under the policy that `policy` prints."""

import contextlib
import functools
import json
import os
import threading

import pytest
import yaml
from harness import Host
from harness.examples import FOLDER
from harness.host import COMMAND, until
from harness.moto_ec2 import Ec2

from agent.tools.simulator import Fault, SimulatedAws

# A /dev that only the agent sees, with a node that leads to no device.
OWN_DEV = "mount -t tmpfs none /dev && mknod /dev/null c 1 3 && mknod /dev/urandom c 1 9 && mknod /dev/xvdh b 60 0"
WITH_DEVICE = ("unshare", "--mount", "sh", "-c", f'{OWN_DEV} && exec "$@"', "-", COMMAND)
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a device node")


@pytest.fixture
def ec2(moto_url, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    return Ec2(moto_url)


def printed_policy(host, aws, config, *flags):
    result = host.agent("policy", config, "--region=us-east-1", *flags, env=aws.user_credentials)
    assert result.code == 0, result.output
    return json.loads(result.stdout)


def claiming(host, kind, pool, **more):
    step = {"attach": kind, "tags": {"Pool": pool}, "capture": "got", **more}
    return host.config({"steps": [step, {"run": "echo $ID >got", "env": {"ID": "{{ vars.got.id }}"}, "cwd": "WORK/"}]})


def without_host_steps(name, kept):
    """The others would change this machine."""
    config = yaml.safe_load((FOLDER / name).read_text())
    return {**config, "steps": [step for step in config["steps"] if kept & step.keys()]}


@needs_root
def test_ten_agents_get_a_volume_each_and_the_eleventh_is_told_why(ec2, tmp_path):
    volumes = [ec2.make("volume", Pool=ec2.vpc) for _ in range(10)]
    strangers = [ec2.make("volume", "us-east-1b", Pool=ec2.vpc), ec2.make("volume", Pool="other")]
    all_have_looked = threading.Barrier(10, timeout=240)

    def hold_the_first_claim(aws, call, moment):
        if moment == "before" and [one for one in aws.calls if one.action == "AttachVolume"] == [call]:
            all_have_looked.wait()

    with contextlib.ExitStack() as stack:
        clouds = [stack.enter_context(SimulatedAws()) for _ in range(11)]
        hosts = [stack.enter_context(Host(tmp_path / str(n), aws.environment())) for n, aws in enumerate(clouds)]
        configs = [claiming(host, "volume", ec2.vpc, device="/dev/xvdh") for host in hosts[:10]]
        policy = printed_policy(hosts[0], clouds[0], configs[0])
        for aws in clouds:
            ec2.launch(aws)
            aws.policy = policy
            aws.on_call = functools.partial(hold_the_first_claim, aws)
        racers = [host.spawn("run", config, program=WITH_DEVICE) for host, config in zip(hosts, configs)]
        outputs = [racer.communicate() for racer in racers]
        assert [racer.returncode for racer in racers] == [0] * 10, outputs
        late = hosts[10].agent("run", claiming(hosts[10], "volume", ec2.vpc, device="/dev/xvdh", timeout=8))

        got = {host.lines("got")[0]: aws.instance.id for host, aws in zip(hosts[:10], clouds)}
        assert got == {volume: ec2.holder(volume) for volume in volumes}
        assert [aws.stack.signals for aws in clouds] == [["SUCCESS"]] * 10 + [["FAILURE"]]
        assert "is free, of 10" in late.output
        assert list(map(ec2.holder, strangers)) == [None, None]


@pytest.mark.parametrize("kind", ["address", "interface"])
def test_a_lost_reply_and_a_second_run_claim_no_second_one(ec2, host, aws, kind):
    things = [ec2.make(kind, Pool=ec2.vpc) for _ in range(3)]
    ec2.launch(aws)
    config = claiming(host, kind, ec2.vpc)
    aws.policy = printed_policy(host, aws, config)
    lost = aws.inject(Fault("lose_reply", "ec2", "A*", times=1))

    for flags in ([], ["--again"]):
        result = host.agent("run", config, *flags)
        assert result.code == 0, result.output
        assert [thing for thing in things if ec2.holder(thing)] == host.lines("got")
        assert lost.hits == 1


@needs_root
def test_it_waits_for_a_predecessor_and_then_for_the_device(ec2, host, aws):
    volume = ec2.make("volume", Pool=ec2.vpc)
    predecessor = ec2.instance()
    ec2.client.attach_volume(VolumeId=volume, InstanceId=predecessor, Device="/dev/xvdh")
    ec2.launch(aws)
    step = {"attach": "volume", "id": volume, "device": "/dev/xvdz", "timeout": 20}
    runner = host.spawn("run", host.config({"steps": [step]}), program=WITH_DEVICE)
    until(lambda: sum(call.action == "DescribeVolumes" for call in aws.calls) > 1)
    assert not any(call.action == "AttachVolume" for call in aws.calls)

    ec2.client.detach_volume(VolumeId=volume, InstanceId=predecessor, Device="/dev/xvdh")

    assert b"there is no device /dev/xvdz" in b"".join(runner.communicate())
    assert ec2.holder(volume) == aws.instance.id
    assert aws.stack.signals == ["FAILURE"]


@needs_root
def test_sdh_is_xvdh_and_an_empty_list_of_ids_is_not_any(ec2, host, aws):
    ours, free = (ec2.make("volume", Pool=ec2.vpc) for _ in range(2))
    ec2.launch(aws)
    ec2.client.attach_volume(VolumeId=ours, InstanceId=aws.instance.id, Device="/dev/sdh")
    step = {"attach": "volume", "tags": {"Pool": ec2.vpc}, "device": "/dev/xvdh"}
    config = host.config({"steps": [step, {**step, "device": "/dev/xvdi", "id": "{{ [] }}", "timeout": 20}]})

    result = host.agent("run", config, program=WITH_DEVICE)

    assert "the list is empty" in result.output
    assert ec2.holder(free) is None


def test_the_nat_example_takes_over_the_address_and_the_routes(ec2, host, aws):
    address, new, old = (ec2.make(kind, Nat=ec2.vpc) for kind in ("address", "table", "table"))
    ec2.client.create_route(RouteTableId=old, DestinationCidrBlock="0.0.0.0/0", InstanceId=ec2.instance())
    ec2.launch(aws)
    aws.instance.tags["Nat"] = ec2.vpc
    aws.policy = printed_policy(host, aws, FOLDER / "nat-instance.yaml")

    host.succeed(without_host_steps("nat-instance.yaml", {"aws", "attach"}))

    me = aws.instance.id
    tables = ec2.client.describe_route_tables(RouteTableIds=[new, old])["RouteTables"]
    assert [route["InstanceId"] for table in tables for route in table["Routes"] if "InstanceId" in route] == [me, me]
    attribute = ec2.client.describe_instance_attribute(InstanceId=me, Attribute="sourceDestCheck")
    assert ec2.holder(address) == me
    assert not attribute["SourceDestCheck"]["Value"]
    assert aws.stack.signals == ["SUCCESS"]


@needs_root
def test_the_search_example_takes_a_volume_and_is_named_for_it(ec2, host, aws):
    volume = ec2.make("volume", Cluster="search", Name="data-3")
    ec2.launch(aws)
    aws.group.add_peer()
    aws.secrets.put("search/tls", json.dumps({name: f"the {name}" for name in ("ca.crt", "tls.crt", "tls.key")}))
    aws.policy = printed_policy(host, aws, FOLDER / "search-node.yaml")
    text = json.dumps(without_host_steps("search-node.yaml", {"aws", "attach", "edit", "file"}))
    config = host.config(text.replace("/etc/elasticsearch/", "WORK/").replace("root:elasticsearch", "root"))

    result = host.agent("run", config, program=WITH_DEVICE)

    assert result.code == 0, result.output
    assert ec2.holder(volume) == aws.instance.id, result.output
    settings = yaml.safe_load((host.work / "elasticsearch.yml").read_text())
    assert settings["node.name"] == "data-3"
    assert settings["gateway.expected_data_nodes"] == 2
    assert host.lines("certs/tls.key") == ["the tls.key"]
