"""The main job: one line of userdata boots an instance, and every listener hears how it went."""

import gzip
import hashlib
import os
import stat

import pytest
from harness.archives import tar
from harness.one_run import mode

from agent.cli.run import parse_run
from agent.config.sources import read_document
from agent.deadline import Deadline
from agent.errors import AgentError

GOOD = "steps: [{name: hello, run: echo hello}]"
COUNTING = "steps: [{name: count, run: 'echo x >> $WORK/count; test ! -e $WORK/break'}]"
PRIVATE_FILES = {
    "config.json",
    "request.json",
    "values.json",
    "credentials.json",
    "identity.json",
    "0002.log",
    "agent.jsonl",
}


def test_a_config_from_s3_boots_an_instance(host, fleet):
    archive = tar(("app-1/bin/migrate", b'#!/bin/sh\necho "migrated $1"\n', 0o755))
    fleet.s3.put("releases", "app.tgz", archive)
    fleet.instance.tags["Stage"] = "prod"
    config = f"""
        vars: {{stage: "{{{{ tag('Stage') }}}}"}}
        steps:
          - fetch: s3://releases/app.tgz
            sha256: {hashlib.sha256(archive).hexdigest()}
            to: WORK/app
            extract: true
            strip: 1
          - file: WORK/app.env
            content: |
              INSTANCE={{{{ instance.id }}}}
          - name: migrate
            run: $WORK/app/bin/migrate "$STAGE"
            env: {{STAGE: "{{{{ vars.stage }}}}"}}
    """
    with open(host.config(config), "rb") as file:
        fleet.s3.put("boot", "web.yaml", file.read())

    result = host.agent("run", "s3://boot/web.yaml")

    assert result.code == 0, result.output
    assert (host.work / "app.env").read_text() == f"INSTANCE={fleet.instance.id}\n"
    assert host.agent("logs", "migrate").stdout == "migrated prod\n"
    assert host.marker() == "0\n"
    assert fleet.group.results == [("bootstrap-launch", "CONTINUE")]
    assert fleet.stack.signals == ["SUCCESS"]
    assert fleet.group.health == []
    status = host.status()
    assert status["schema"] == 1
    assert status["state"] == "succeeded"
    assert status["instance_id"] == fleet.instance.id
    assert host.published() == status


def test_run_finds_a_config_at_the_default_path(offline):
    (offline.root / "etc/bootstrap-agent").mkdir(parents=True)
    offline.config(GOOD, "root/etc/bootstrap-agent/config.yaml")

    result = offline.agent("run")

    assert result.code == 0, result.output
    assert offline.agent("logs", "hello").stdout == "hello\n"


def test_a_config_can_be_the_userdata_itself(offline):
    path = offline.config(f"#!/usr/bin/env bootstrap-agent\n{GOOD}", "part-001")
    os.chmod(path, 0o700)

    result = offline.agent(program=[path])

    assert result.code == 0, result.output
    assert offline.agent("logs", "hello").stdout == "hello\n"


@pytest.mark.parametrize(
    ("config", "arguments", "code", "message"),
    [
        (None, [], 1, "steps:\n  - name: hello\n    run: echo hello"),
        (b"", [], 1, "the config is empty"),
        ("steps:\n  - run: 'true'\n  - # later\n  - run: 'true'", [], 1, "config.yaml:3:4: this step is empty"),
        (GOOD, ["--deadline", "soon"], 2, '"soon" is not a duration'),
    ],
)
def test_bad_input_gives_one_message_and_a_signalled_failure(host, fleet, config, arguments, code, message):
    if config is not None:
        arguments = [host.config(config), *arguments]

    result = host.agent("run", *arguments)

    assert result.code == code
    assert result.output.count(message) == 1, result.output
    assert host.status()["state"] == "failed"
    assert host.marker() == "1\n"
    assert fleet.stack.signals == ["FAILURE"]
    assert fleet.group.results == [("bootstrap-launch", "ABANDON")]
    assert host.agent("logs").stdout == ""


def test_config_sets_without_init_are_bad_usage():
    with pytest.raises(AgentError, match="--configsets go with --init") as caught:
        parse_run(["--configsets", "a"])
    assert caught.value.code == "bad_usage"


def test_a_pin_is_of_the_bytes_as_they_are_stored(offline):
    data = gzip.compress(GOOD.encode())
    source = f"{offline.config(data)}#sha256={hashlib.sha256(data).hexdigest()}"
    assert read_document(source, None, Deadline(30)).text == GOOD


def test_a_wrong_pin_runs_nothing(offline):
    result = offline.agent("run", offline.config("steps: [{run: touch $WORK/ran}]") + "#sha256=" + "0" * 64)
    assert result.code == 1
    assert offline.status()["reason"]["code"] == "checksum_mismatch"
    assert not (offline.work / "ran").exists()


def test_declared_listeners_hear_of_a_broken_config_or_flag(host, aws):
    marker = host.work / "userdata.output"
    config = {
        "signals": {"wait_handle": aws.wait_handle(), "codedeploy": {"marker": str(marker)}},
        "steps": [{"rn": 1}],
    }
    result = host.run(config, "--dedline", "5m")
    assert result.code == 2, result.output
    assert result.output.count('did you mean "--deadline"?') == 1, result.output
    assert [body["Status"] for body in aws.wait_handle_signals] == ["FAILURE"]
    assert marker.read_text() == "1\n"
    assert "start --no-block codedeploy-agent.service" in (host.directory / "systemctl-calls").read_text()


def test_a_mistyped_command_starts_and_signals_nothing(host, fleet):
    result = host.agent("staus")
    assert result.code == 2
    assert fleet.calls == []
    assert 'did you mean "status"?' in result.stderr
    assert host.agent("status").code == 4


def calls_beyond_imds(aws):
    return [call for call in aws.calls if call.service != "imds"]


def test_a_second_run_repeats_no_step(host, fleet):
    assert host.run(COUNTING).code == 0

    assert host.run(COUNTING).code == 0

    assert host.lines("count") == ["x"]


def test_again_repeats_the_steps_but_signals_nothing_and_leaves_the_verdict(host, fleet):
    host.succeed(COUNTING)
    (host.work / "break").touch()
    calls_before = len(calls_beyond_imds(fleet))

    assert host.agent("run", "--again").code == 1

    status = host.status()
    assert status["state"] == "succeeded"
    assert status["rerun"]["state"] == "failed"
    assert host.marker() == "0\n"
    assert host.lines("count") == ["x", "x"]
    assert len(calls_beyond_imds(fleet)) == calls_before


def test_only_the_public_files_are_readable_whatever_the_umask(host, aws):
    host.succeed("steps: [{run: echo secret, capture: x}, {run: echo out}]", umask=0o077)
    host.kill_everything()  # The guard would go on writing while it waits for a late stack.

    files = [path for path in host.root.rglob("*") if path.is_file()]
    public = {path.name for path in files if path.stat().st_mode & stat.S_IROTH}
    assert public.issuperset({"status.json", "exit-code", "record.json", "steps.jsonl"})
    assert public.isdisjoint(PRIVATE_FILES)


def test_a_steps_files_get_the_usual_modes_whatever_the_umask(offline):
    offline.succeed("steps: [{file: WORK/a/b, content: ''}]", umask=0o077)

    assert mode(offline.work / "a") == "0755"
    assert mode(offline.work / "a/b") == "0644"
