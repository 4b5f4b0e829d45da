"""Expressions get their values from vars, tags, parameters, secrets and the instance."""

import json
from unittest import mock

import pytest
from harness import until

from agent.config.facts import read_instance_fact
from agent.deadline import Deadline
from agent.tools.simulator import Fault


def test_lookups(host, aws):
    aws.instance.tags.update({"Stage": "{{ 1 + 1 }}", "k8s.io/role": "node"})
    aws.parameters.put("/app/size", "3")
    aws.secrets.put("db", json.dumps({"port": 5432}))
    aws.inject(Fault("throttle", "ssm", times=2))
    runner = host.start(
        """
        vars: {given: config, items: [1, 2], nested: {size: "{{ ssm('/app/size') }}"}}
        steps:
          - file: WORK/out
            content: |
              {{ tag('Stage') }} {{ tag('k8s.io/role') }} {{ tag('Absent', default='none') }} {{ tag('Late') }}
              {{ vars.nested.size }} {{ ssm('/absent', default=7) }} {{ secret('db', 'port') }} {{ vars.given }}
              {{ vars.items }} {{ vars.other | default(true) }} ${#list[@]} {{ instance.zone }}
              {{ instance.hostname }}
        """,
        "--var",
        "given=flag",
    )
    until(lambda: 'no tag \\"Late' in host.read_log())
    aws.instance.tags["Late"] = "came"
    assert runner.wait() == 0, host.status()
    assert host.lines("out") == [
        "{{ 1 + 1 }} node none came",
        "3 7 5432 flag",
        f"[1, 2] true ${{#list[@]}} {aws.instance.zone}",
        f"ip-{aws.instance.private_ip.replace('.', '-')}.ec2.internal",
    ]


def test_the_hostname_leaves_out_the_other_domains_of_the_dhcp_options():
    aws = mock.Mock()
    aws.instance.identity.return_value.facts.return_value = {}
    aws.imds.text.return_value = "ip-10-0-0-5.a.example b.example"

    assert read_instance_fact(aws, "hostname", Deadline()) == "ip-10-0-0-5.a.example"


def test_parameters_are_read_together_where_allowed_but_never_across_a_command(host, aws):
    for name in "abcdefg":
        aws.parameters.put(name, name)
    denial = aws.inject(Fault("deny", "ssm", "GetParameters", when=lambda call: "e" in call.params["Names"]))
    runner = host.start(
        """
        vars: {b: "{{ ssm('b') }}", f: "{{ ssm('f') }}"}
        steps:
          - {file: WORK/1, content: "{{ ssm('a') }}{{ vars.b }}{{ ssm('absent', default='-') }}"}
          - {file: WORK/2, content: "{{ ssm('c') }}"}
          - {file: WORK/never, content: "{{ ssm('d') }}", when: "false"}
          - wait: WORK/go
          - {file: WORK/3, content: "{{ ssm('a') }}"}
          - run: "true"
          - {file: WORK/4, content: "{{ ssm('e') }}{{ vars.f }}{{ ssm('absent', default='-') }}"}
          - {file: WORK/5, content: "{{ ssm('g') }}"}
        """
    )
    host.wait_for_file("2")
    aws.parameters.put("a", "new")
    (host.work / "go").touch()

    assert runner.wait() == 0
    assert [host.lines(name) for name in "12345"] == [["ab-"], ["c"], ["new"], ["ef-"], ["g"]]
    read_alone = [call.params["Name"] for call in aws.calls if call.action == "GetParameter"]
    assert read_alone[:2] == ["absent", "a"]
    # The last batch was denied, so each of its parameters was read alone.
    assert denial.hits
    assert read_alone[2:6] == ["e", "f", "absent", "g"]


# Each case is a part of the reason that a step must fail with, and that step.
FAILING_STEPS = {
    "from_json: ssm:/app/ports is not JSON": {
        "file": "WORK/x",
        "content": "{{ '[1]' | from_json }} {{ ssm('/app/ports') | from_json }}",
    },
    "{{ 'x' * 2 ** 60 }} ran out of memory": {"file": "WORK/y", "content": "{{ 'x' * 2 ** 60 }}"},
    "cannot read s3://releases/app.tgz: AccessDenied": {"fetch": "s3://releases/app.tgz", "to": "WORK/app"},
}


@pytest.fixture(scope="module")
def failed_status(shared_host, shared_aws):
    """The status of a launch that ignores each of those failures, and then may not read a parameter."""
    shared_aws.parameters.put("/app/ports", "80, 443")
    shared_aws.s3.put("releases", "app.tgz", b"")
    shared_aws.inject(Fault("deny", "s3", "GetObject"))
    shared_aws.inject(Fault("deny", "ssm", when=lambda call: "/a" in parameter_names(call)))
    steps = [{**step, "ignore_errors": True} for step in FAILING_STEPS.values()]
    steps.append({"file": "WORK/z", "content": "{{ ssm('/a', default='') }}"})

    shared_host.fail({"steps": steps})

    return shared_host.status()


def parameter_names(call):
    if "Names" in call.params:
        return call.params["Names"]
    return [call.params.get("Name")]


@pytest.mark.parametrize(("index", "message"), list(enumerate(FAILING_STEPS)))
def test_a_value_that_cannot_be_had_says_why(failed_status, index, message):
    assert message in failed_status["steps"][index]["reason"]["message"]


def test_a_default_does_not_hide_a_denial(failed_status):
    assert failed_status["reason"]["code"] == "access_denied"
    assert "parameter /a:" in failed_status["reason"]["message"]
