"""Proxies, trust and endpoints: each is read as boto3 reads it, and none that is meant for the steps stops a signal."""

import pytest
from harness import until
from harness.verdicts import FAILURE, SUCCESS, heard
from relay import Relay

from agent.tools.simulator import SimulatedAws

DEAD_PROXY = "http://127.0.0.1:9"


def test_a_proxy_needs_no_scheme(host, fleet, tls, tmp_path):
    with Relay(fleet.port, tls) as secure, Relay(fleet.port, proxy=True) as proxy:
        env = {
            "AWS_ENDPOINT_URL": secure.url,
            "AWS_CA_BUNDLE": str(tmp_path / "ca.pem"),
            "https_proxy": f"localhost:{proxy.server_address[1]}",
        }
        host.succeed("steps: []", env=env)
        assert heard(fleet) == SUCCESS
        until(lambda: proxy.connections == secure.connections)


def test_a_bundle_that_no_step_has_written_yet_stops_no_signal(host, fleet, tls, tmp_path):
    fleet.s3.create("logs")
    config = {
        "env": {"AWS_CA_BUNDLE": "WORK/later.pem"},
        "evidence": "s3://logs/",
        "steps": [{"run": "exit 3"}, {"run": "touch $WORK/later.pem"}],
    }
    with Relay(fleet.port, tls) as secure:
        host.run(config, env={"AWS_ENDPOINT_URL": secure.url, "SSL_CERT_FILE": str(tmp_path / "ca.pem")})
        assert heard(fleet) == FAILURE
        until(lambda: f"{fleet.instance.id}/status.json" in fleet.s3.keys("logs"))


@pytest.mark.parametrize("ending", ["exit 3", "kill -9 $PPID"])
def test_a_proxy_that_no_step_has_started_yet_stops_no_signal(host, fleet, ending):
    host.run({"env": {"http_proxy": DEAD_PROXY}, "steps": [{"run": ending}]}, "--wait-handle", fleet.wait_handle())
    assert heard(fleet) == FAILURE
    until(lambda: host.published_signals().get("wait_handle") == "delivered")


def test_the_configs_proxy_is_used_where_it_is_the_only_way(host, fleet, tls, tmp_path):
    with Relay(fleet.port, tls) as secure, Relay(fleet.port, proxy=True) as proxy:
        env = {"AWS_ENDPOINT_URL": secure.url, "AWS_CA_BUNDLE": str(tmp_path / "ca.pem"), "https_proxy": DEAD_PROXY}
        host.succeed({"env": {"https_proxy": proxy.url}, "steps": []}, env=env)
        assert heard(fleet) == SUCCESS


def test_the_steps_own_endpoint_gets_no_signal(host, fleet):
    with SimulatedAws() as store:
        host.succeed({"env": {"AWS_ENDPOINT_URL": store.url}, "steps": []})
        assert heard(fleet) == SUCCESS
        assert store.calls == []


def test_keeping_the_steps_off_imds_stops_no_signal(host, fleet):
    step = {"run": "echo $AWS_EC2_METADATA_DISABLED > $WORK/seen"}
    host.succeed({"env": {"AWS_EC2_METADATA_DISABLED": "true"}, "steps": [step]})
    assert heard(fleet) == SUCCESS
    assert host.lines("seen") == ["true"]


@pytest.mark.parametrize(
    "env",
    [
        {"AWS_PROFILE": "later", "AWS_CONFIG_FILE": "/etc/passwd", "AWS_REGION": "not a region"},
        {"AWS_RETRY_MODE": "no", "AWS_MAX_ATTEMPTS": "no", "AWS_DEFAULTS_MODE": "no", "AWS_DATA_PATH": "/nowhere"},
        {"AWS_ENDPOINT_URL": "127.0.0.1:9"},
        {"AWS_USE_FIPS_ENDPOINT": "true", "AWS_USE_DUALSTACK_ENDPOINT": "true"},
        {"AWS_ACCOUNT_ID_ENDPOINT_MODE": "no", "AWS_REQUEST_MIN_COMPRESSION_SIZE_BYTES": "no"},
        {"AWS_EC2_METADATA_SERVICE_ENDPOINT": DEAD_PROXY},
        {"http_proxy": "http://127.0.0.1:port"},
    ],
    ids=lambda env: "=".join(next(iter(env.items()))),
)
def test_no_setting_of_the_steps_stops_a_signal(host, fleet, env):
    host.run({"env": env, "steps": [{"run": "exit 3"}]})
    assert heard(fleet) == FAILURE
