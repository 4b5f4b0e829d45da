"""`fingerprint` moves exactly when an input does, `status` shows the same digest, and `drift` names what moved."""

import hashlib
import http.server
import json
import re
import threading
from pathlib import Path

import pytest

from agent.aws.connection import Aws
from agent.config.loader import Document
from agent.config.scope import Scope
from agent.deadline import Deadline
from agent.inputs.configs import read_config
from agent.inputs.meaning import plan_digest
from agent.inputs.names import ANY, Names
from agent.inputs.survey import Survey
from agent.tools.simulator import Fault

PASSWORD = "correct-horse-battery"
CONFIG = """
include: [base.yaml]
vars:
  stage: "{{ tag('Stage') }}"
  password: "{{ secret(vars.stage ~ '/db', 'password') }}"
steps:
  - fetch: "s3://releases/app-{{ ssm('/app/release') }}.bin"
    to: WORK/app
  - {fetch: s3://settings/conf/, to: WORK/conf, template: true}
  - {fetch: s3://settings/extra, to: WORK/extra, optional: true}
  - file: WORK/env
    content: "{{ instance.id }} {{ vars.password }}"
"""
BASE = b"steps: [{name: base, run: 'true'}]"
TEMPLATE = b"{# ssm('/commented') #}{% for name in ['key'] %}{{ ssm('/app/' ~ name) }}{% endfor %}"
READS = ("s3", "ssm", "secretsmanager")


@pytest.fixture
def stocked(aws, host):
    aws.instance.tags["Stage"] = "prod"
    aws.s3.put("boot", "base.yaml", BASE)
    aws.s3.put("releases", "app-7.bin", b"seven")
    aws.s3.put("settings", "conf/app.conf", TEMPLATE)
    aws.parameters.put("/app/release", "7")
    aws.parameters.put("/app/key", "a-secure-string", secure=True)
    aws.secrets.put("prod/db", json.dumps({"password": PASSWORD}))
    publish(aws, host, CONFIG)
    return aws


def publish(aws, host, text):
    aws.s3.put("boot", "web.yaml", Path(host.config(text)).read_bytes())


def from_laptop(agent, aws, *arguments):
    return agent("fingerprint", *arguments, env=aws.user_credentials)


def digest(agent, aws, source="s3://boot/web.yaml", *flags):
    result = from_laptop(agent, aws, source, "--var", "tag.Stage=prod", *flags)
    assert result.code == 0, result.output
    assert re.fullmatch("[0-9a-f]{64}\n", result.stdout)
    return result.stdout.strip()


def reads(aws):
    return [
        (call.action, call.params.get("Key") or call.params.get("Name") or call.params.get("SecretId"))
        for call in aws.calls
        if call.service in READS
    ]


def test_the_digest_lists_its_inputs_and_reads_no_secret_or_download(host, stocked):
    result = from_laptop(host.agent, stocked, "s3://boot/web.yaml", "--var", "tag.Stage=prod", "--list")

    listed = [line.split()[0] for line in result.stderr.splitlines() if not line.startswith("note:")]
    assert listed == [
        "s3://releases/app-7.bin",
        "s3://settings/conf/",
        "s3://settings/extra",
        "secret:prod/db",
        "ssm:/app/key",
        "ssm:/app/release",
    ]
    assert "instance.id, tag('Stage')" in result.stderr
    assert ("GetObject", "app-7.bin") not in reads(stocked)
    assert ("GetSecretValue", "prod/db") not in reads(stocked)
    reads_of_key = [call for call in stocked.calls if call.params.get("Name") == "/app/key"]
    assert not any(call.params.get("WithDecryption") for call in reads_of_key)
    assert not any(call.service == "imds" for call in stocked.calls)
    assert not host.root.exists()


@pytest.fixture
def booted(host, stocked):
    assert host.agent("run", "s3://boot/web.yaml").code == 0
    return stocked


def test_the_digest_is_the_one_that_a_boot_applies(host, in_process, booted):
    expected = digest(in_process, booted)

    assert host.published()["fingerprint"] == expected
    assert f"fingerprint: {expected}\n" in host.agent("status").stdout
    assert in_process("drift") == (0, f"no drift: this instance matches {expected}\n", "")


def test_a_boots_fingerprint_asks_for_nothing_that_the_boot_has_read(booted):
    calls = reads(booted)

    actions = {action for action, _ in calls}
    assert actions.isdisjoint({"HeadObject", "DescribeSecret"})
    assert calls.count(("GetObject", "conf/app.conf")) == 1
    assert calls.count(("GetParameter", "/app/release")) == 1


def test_the_digest_moves_with_an_include_and_with_a_secret(in_process, stocked):
    first = digest(in_process, stocked)
    stocked.s3.put("boot", "base.yaml", BASE.replace(b"true", b"false"))
    second = digest(in_process, stocked)
    stocked.secrets.put("prod/db", json.dumps({"password": "rotated-too"}))
    third = digest(in_process, stocked)

    assert len({first, second, third}) == 3


def test_drift_names_each_input_that_moved_until_the_config_is_applied_again(host, in_process, booted):
    booted.s3.put("boot", "base.yaml", BASE.replace(b"true", b"false"))
    booted.secrets.put("prod/db", json.dumps({"password": "rotated-too"}))
    booted.s3.put("settings", "conf/new.conf", b"new")
    booted.s3.put("settings", "extra", b"here now")
    booted.parameters.put("/app/key", "rotated", secure=True)
    booted.s3.put("releases", "app-7.bin", b"rebuilt")

    result = host.agent("drift", "--json")

    assert result.code == 1
    assert {(change["change"], change["input"]) for change in json.loads(result.stdout)["changes"]} == {
        ("changed", "s3://boot/base.yaml"),
        ("changed", "s3://settings/conf/"),
        ("added", "s3://settings/extra"),
        ("changed", "ssm:/app/key"),
        ("changed", "secret:prod/db"),
        ("changed", "s3://releases/app-7.bin"),
    }
    assert PASSWORD not in (host.state / "runs/launch/inputs.json").read_text()

    booted.s3.put("boot", "base.yaml", BASE)
    assert host.agent("run", "--again").code == 0
    assert in_process("drift").code == 0


def test_the_digest_is_the_same_wherever_and_however_the_config_is_saved(host, in_process, stocked):
    text = "# saved on Windows\n" + Path(host.config(CONFIG)).read_text()
    host.config(BASE, "base.yaml")
    local = host.config(text.replace("\n", "\r\n").encode("utf-16"))

    assert digest(in_process, stocked, local) == digest(in_process, stocked)


def test_what_only_the_instance_knows_is_asked_for(host, in_process, aws):
    config = """
        steps:
          - {run: echo 1, capture: build}
          - {fetch: "s3://releases/{{ host.arch }}", to: /a}
          - {fetch: "s3://releases/{{ vars.build }}", to: /b}
          - {fetch: "s3://releases/{{ vars.flag }}", to: /c}
          - {file: /d, content: "{{ ssm(tag('Stage', default='dev') ~ '/x') }} {{ ssm(imds('mac')) }}"}
          - {fetch: s3://no-such-bucket/x, to: /e}
    """
    result = from_laptop(in_process, aws, host.config(config))

    assert result.code == 1
    assert result.stdout == ""
    for flag in ("host.arch", "build", "tag.Stage", "imds.mac"):
        assert f"give it with --var {flag}=VALUE" in result.stderr
    assert "vars.flag is not defined" in result.stderr
    assert "s3://no-such-bucket/x" in result.stderr


def test_a_mistyped_fact_is_bad_usage(host, aws):
    result = from_laptop(host.agent, aws, host.config("steps: []"), "--var", "host.ach=arm64")

    assert result.code == 2
    assert 'did you mean "host.arch"?' in result.stderr


class Web(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.server.body)))
        if self.path == "/tagged":
            self.send_header("ETag", f'"{len(self.server.body)}"')
        self.end_headers()
        self.wfile.write(self.server.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def web():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Web) as server:
        server.body = b"one"
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_inputs_that_the_launch_did_not_read_get_their_versions_after_the_signals(host, in_process, fleet, web):
    fleet.s3.put("releases", "7", b"built")
    fleet.s3.put("settings", "skipped", b"{{ ssm('/in/template') }}")
    fleet.parameters.put("/in/template", "x")
    fleet.secrets.put("later", PASSWORD)
    config = f"""
        steps:
          - {{run: echo 7, capture: build}}
          - {{fetch: "s3://releases/{{{{ vars.build }}}}", to: WORK/a}}
          - {{fetch: s3://settings/skipped, to: WORK/b, template: true, when: "false"}}
          - {{fetch: "{web.url}/tagged", to: WORK/c}}
          - {{fetch: "{web.url}/bare", to: WORK/d}}
          - {{fetch: "{web.url}/pinned", to: WORK/e, sha256: "{hashlib.sha256(web.body).hexdigest()}"}}
        on_boot:
          - {{file: WORK/f, content: "{{{{ secret('later') }}}}"}}
    """
    assert host.run(config).code == 0

    actions = [call.action for call in fleet.calls]
    assert actions.index("SignalResource") < actions.index("DescribeSecret")
    assert host.published()["fingerprint"] == digest(in_process, fleet, host.config(config), "--var", "build=7")
    web.body = b"another"
    fleet.parameters.put("/in/template", "y")
    changed = [line.split()[1].rstrip(":") for line in in_process("drift").stdout.splitlines()]
    assert changed == [f"{web.url}/bare", f"{web.url}/tagged", "ssm:/in/template"]


def test_a_version_that_cannot_be_read_costs_the_fingerprint_and_not_the_boot(host, in_process, fleet):
    fleet.parameters.put("/later", "x")
    fleet.inject(Fault("deny", "ssm"))

    host.succeed("on_boot: [{file: WORK/f, content: \"{{ ssm('/later') }}\"}]")

    assert fleet.stack.signals == ["SUCCESS"]
    assert host.published()["fingerprint"] is None
    fleet.clear_faults()
    assert in_process("drift")[:2] == (2, "cannot tell: ssm:/later: its version at the launch is not known\n")


def test_drift_cannot_tell_before_a_launch(in_process):
    assert in_process("drift").code == 2


def test_drift_follows_what_a_later_boot_has_read(host, in_process, aws):
    aws.parameters.put("/later", "old")
    publish(aws, host, "on_boot: [{file: WORK/f, content: \"{{ ssm('/later') }}\"}]\nsteps: [{directory: '/'}]")
    assert host.agent("run", "s3://boot/web.yaml").code == 0
    aws.parameters.put("/later", "new")
    assert in_process("drift").code == 1

    host.cut_power()
    host.agent("resume")

    assert host.lines("f") == ["new"]
    assert in_process("drift").code == 0


@pytest.fixture
def launched(host, aws):
    """An instance that has applied a config with no inputs, from S3."""
    publish(aws, host, "env: {A: b}\nsteps: [{directory: '/'}]")
    assert host.agent("run", "s3://boot/web.yaml").code == 0
    return aws


def test_a_config_that_is_only_spelt_differently_has_not_drifted(host, in_process, launched):
    publish(launched, host, '# the same\nsteps:\n  - directory: "/"\nenv: {A: b}')
    assert in_process("drift").code == 0


def test_a_config_that_is_no_longer_valid_has_changed(host, in_process, launched):
    publish(launched, host, "steps: [{rnu: 'true'}]")
    result = in_process("drift")
    assert result.code == 1
    assert result.stdout.startswith("changed  s3://boot/web.yaml: ")


def test_a_config_that_was_deleted_is_reported_as_removed(in_process, launched):
    launched.s3.delete("boot", "web.yaml")
    result = in_process("drift")
    assert result.code == 1
    assert result.stdout == "removed  s3://boot/web.yaml: it no longer exists\n"


def test_drift_cannot_tell_when_the_config_may_not_be_read(in_process, launched):
    launched.inject(Fault("deny", "s3"))
    result = in_process("drift")
    assert result.code == 2
    assert "AccessDenied" in result.stdout


def load(text, **facts):
    names = Names(Scope(Aws(None, on_instance=False), {}, Deadline(60)), facts, reads_values=False)
    return read_config("config", names, lambda source: Document(source, text)), names


def meaning(text):
    config, _ = load(text)
    return plan_digest(config.plan)


@pytest.mark.parametrize(
    ("text", "respelt"),
    [
        ("steps: [{file: /a, content: b}]", '{"steps": [{"content": "b", "file": "/a"}], "version": 1}'),
        ("steps: [{run: a, env: {A: 1, B: b}}]", "x-: &e {B: b}\nsteps: [{run: 'a', env: {<<: *e, A: '1'}}]"),
        ("steps: [{service: a}]", "steps: [{service: a, restart_on: []}]"),
        ("deadline: 5m", "deadline: PT300S\non_boot: []\nsignals: {cloudformation: {}}\nenv:"),
        ("steps: [{run: a}]", "steps: [{run: a, retries: 0, cwd: /, always: no, raw: true}]"),
        ("steps: [{file: \"/{{host.os~'a'}}\", content: b}]", "steps: [{file: '/{{ host.os ~ \"a\" }}', content: b}]"),
        ("steps: [{run: a, when: host.cpus>1}]", "steps: [{run: a, when: host.cpus > 1}]"),
    ],
)
def test_spelling_does_not_move_the_digest(text, respelt):
    assert meaning(text) == meaning(respelt)


def test_every_change_of_meaning_moves_the_digest():
    steps = [
        "run: a",
        "run: [a]",
        "run: 'a '",
        "run: a, name: x",
        "run: a, needs: []",
        "run: a, always: true",
        "run: a, sensitive: true",
        "run: a, when: 'true'",
        "run: a, retries: 1",
        "run: a, capture: x",
        "run: a}, {run: b",
        "run: b}, {run: a",
        "edit: /a, line: b, match: c",
        "edit: /a, line: b, match: d",
        "file: /a, content: '{{ 1 }}'",
        "file: /a, content: '{{ 1 }}', raw: true",
        "file: /a, content: ' {{ 1 }}'",
        "edit: /a, merge: {a: 1}",
        "edit: /a, merge: {a: '1'}",
        "edit: /a, merge: {a: true}",
    ]
    configs = [f"steps: [{{{step}}}]" for step in steps]
    configs += [
        "on_boot: [{run: a}]",
        "steps: []",
        "on_failure: keep",
        "vars: {a: 1}",
        "env: {A: 1}",
        "signals: {codedeploy: true}",
        "signals: {lifecycle: false}",
        "signals: {lifecycle: {hook: a}}",
        "health: {check: /a}",
        "health: {check: /a, failures: 1}",
    ]
    assert len({meaning(config) for config in configs}) == len(configs)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ ssm('a') if host.cpus > 1 else secret(name='b', key='k') }}", ["a", "b"]),
        ("{{ ssm('a', default=ssm('b')) }}", ["a", "b"]),
        ("{% for k, v in {'a': 1, 'b': 2}.items() %}{{ ssm(k ~ v ~ loop.index) }}{% endfor %}", ["a11", "b22"]),
        ("{% for n in range(host.cpus) %}{{ instance.id }}{{ ssm('a') }}{% endfor %}", ["a"]),
        ("{% set p = vars.app ~ '/' %}{% with q = p ~ 'x' %}{{ ssm(q) }}{% endwith %}", ["web/x"]),
        ("{% if 1 > 2 %}{% set p = 'a' %}{% else %}{% set p = 'b' %}{{ host.os }}{% endif %}{{ ssm(p) }}", ["b"]),
        ("{% for secret in [1] %}{{ secret }}{% endfor %}", []),
        ("{{ ssm(vars.given) if vars.given is defined else '' }}", []),
        ("{% macro m() %}{{ ssm('a') }}{% endmacro %}", ["a"]),
        ("{{ ssm(vars.path ~ '/x') }}", ["/*/web/x"]),
        ("{% set p = tag('A') | lower ~ '/' %}{{ ssm(p ~ ('a' if host.cpus else 'b')) }}", ["*/a", "*/b"]),
        ("{% macro m(n) %}{{ ssm(n) }}{% endmacro %}", None),
        ("{% set read = ssm %}{{ read('a') }}", None),
        ("{{ ssm(tag('A')) }}", None),
    ],
)
def test_the_walk_follows_names_through_a_template_or_says_that_it_cannot(template, expected):
    variables = {"app": "web", "path": "/{{ tag('Stage') }}/{{ vars.app }}"}
    config, names = load(json.dumps({"vars": variables, "steps": [{"file": "/a", "content": template}]}))

    survey = Survey(config, names, patterns=True)

    names_found = [item.name.replace(ANY, "*") for item in survey.inputs if item.kind != "tag"]
    if expected is None:
        assert names_found == []
        assert len(survey.gaps) == 1
    else:
        assert names_found == expected
        assert len(survey.gaps) == 0
