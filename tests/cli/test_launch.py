"""The main job: one line of userdata boots an instance, and every listener hears how it went."""

import fcntl
import gzip
import hashlib
import io
import json
import os
import stat
import tarfile

import pytest
from harness import allow, released, until

from agent.cli.run import parse_run
from agent.config.sources import read_document
from agent.deadline import Deadline
from agent.errors import AgentError

GOOD = "steps: [{name: hello, run: echo hello}]"


def test_a_config_from_s3_boots_an_instance(host, fleet):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        member = tarfile.TarInfo("app-1/bin/migrate")
        script = b'#!/bin/sh\necho "migrated $1"\n'
        member.size, member.mode = len(script), 0o755
        tar.addfile(member, io.BytesIO(script))
    fleet.s3.put("releases", "app.tgz", archive.getvalue())
    fleet.instance.tags["Stage"] = "prod"
    config = f"""
        vars: {{stage: "{{{{ tag('Stage') }}}}"}}
        steps:
          - fetch: s3://releases/app.tgz
            sha256: {hashlib.sha256(archive.getvalue()).hexdigest()}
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
    assert (status["schema"], status["state"], status["instance_id"]) == (1, "succeeded", fleet.instance.id)
    assert host.published() == status


def test_a_failure_is_told_in_order_with_the_removal_last_and_its_status_fits_one_screen(host, fleet):
    fleet.s3.create("logs")
    handle = fleet.wait_handle()
    steps = [{"name": f"s{n}", "directory": f"WORK/{n}"} for n in range(40)]
    steps.insert(20, {"name": "migrate", "run": "seq 500; echo no such table; exit 3"})
    result = host.run({"steps": steps, "evidence": "s3://logs/boot/"}, "--wait-handle", handle)

    assert result.code == 1
    told = [
        c.action
        for c in fleet.calls
        if c.action in ("PutObject", "SignalResource", "signal", "CompleteLifecycleAction")
    ]
    assert list(dict.fromkeys(told)) == ["PutObject", "SignalResource", "signal", "CompleteLifecycleAction"]
    assert (host.marker(), fleet.stack.signals) == ("1\n", ["FAILURE"])
    assert fleet.wait_handle_signals[0]["Reason"] == 'step "migrate": exit 3'
    assert (fleet.group.results, fleet.group.health) == ([("bootstrap-launch", "ABANDON")], [])
    folder = f"boot/{fleet.instance.id}"
    assert json.loads(fleet.s3.get("logs", f"{folder}/status.json"))["state"] == "failed"
    assert b"no such table" in fleet.s3.get("logs", f"{folder}/steps.log")
    assert [step["state"] for step in host.status()["steps"]] == [*["succeeded"] * 20, "failed", *["skipped"] * 20]

    shown = host.agent("status")
    assert shown.code == 1
    assert len(shown.stdout.splitlines()) <= 28  # two of them are for the evidence and the wait handle
    for expected in ('step "migrate": exit 3', "no such table", "ABANDON", "FAILURE", "bootstrap-agent logs migrate"):
        assert expected in shown.stdout


@pytest.mark.parametrize("form", ["default path", "userdata"])
def test_a_config_needs_no_argument(offline, form):
    if form == "default path":
        (offline.root / "etc/bootstrap-agent").mkdir(parents=True)
        offline.config(GOOD, "root/etc/bootstrap-agent/config.yaml")
        result = offline.agent("run")
    else:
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
    result = host.agent("run", *([] if config is None else [host.config(config)]), *arguments)

    assert result.code == code
    assert result.output.count(message) == 1, result.output
    assert (host.status()["state"], host.marker()) == ("failed", "1\n")
    assert (fleet.stack.signals, fleet.group.results) == (["FAILURE"], [("bootstrap-launch", "ABANDON")])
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
    assert (result.code, offline.status()["reason"]["code"]) == (1, "checksum_mismatch")
    assert not (offline.work / "ran").exists()


def test_declared_listeners_hear_of_a_broken_config_or_flag(host, aws):
    marker = host.work / "userdata.output"
    config = {
        "signals": {"wait_handle": aws.wait_handle(), "codedeploy": {"marker": str(marker)}},
        "steps": [{"rn": 1}],
    }
    result = host.run(config, "--dedline", "5m")
    assert (result.code, result.output.count('did you mean "--deadline"?')) == (2, 1), result.output
    assert [body["Status"] for body in aws.wait_handle_signals] == ["FAILURE"]
    assert marker.read_text() == "1\n"
    assert "start --no-block codedeploy-agent.service" in (host.directory / "systemctl-calls").read_text()


def test_a_mistyped_command_starts_and_signals_nothing(host, fleet):
    result = host.agent("staus")
    assert (result.code, fleet.calls) == (2, [])
    assert 'did you mean "status"?' in result.stderr
    assert host.agent("status").code == 4


def test_a_second_run_repeats_no_step_and_again_signals_nothing(host, fleet):
    config = "steps: [{name: count, run: 'echo x >> $WORK/count; test ! -e $WORK/break'}]"
    assert [host.run(config).code, host.run(config).code] == [0, 0]
    assert host.lines("count") == ["x"]
    (host.work / "break").touch()
    calls = len([call for call in fleet.calls if call.service != "imds"])

    assert host.agent("run", "--again").code == 1

    status = host.status()
    assert (status["state"], status["rerun"]["state"], host.marker()) == ("succeeded", "failed", "0\n")
    assert host.lines("count") == ["x", "x"]
    assert len([call for call in fleet.calls if call.service != "imds"]) == calls


def test_status_wait_outwaits_never_ran_and_a_run_that_has_detached(host, fleet):
    assert host.agent("status", "--wait", "--timeout", "0.1").code == 3
    gate = host.spawn("status", "--wait")
    config = f"steps: [{{run: touch $WORK/begun}}, {{wait: {host.work}/go}}]"

    assert host.agent("run", "-", "--detach", input=config).code == 0

    host.wait_for_file("begun")
    assert (host.agent("status").code, host.marker(), gate.poll()) == (3, None, None)
    (host.work / "go").touch()
    assert (gate.wait(), host.marker()) == (0, "0\n")
    until(lambda: fleet.stack.signals == ["SUCCESS"])


def test_status_json_catches_up_with_a_step_whose_start_it_missed(offline):
    def states():
        return [step["state"] for step in offline.published()["steps"]]

    offline.start("steps: [{name: first, wait: WORK/go}, {name: second, wait: WORK/never}]")
    until(lambda: states() == ["running", "pending"])
    with open(offline.runtime / "status.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (offline.work / "go").touch()
        until(lambda: '"second"' in offline.read_log())
        allow(3, lambda: states() != ["running", "pending"])
        assert states() == ["running", "pending"]

    until(lambda: states() == ["succeeded", "running"], 30)


def test_only_the_public_files_are_readable_whatever_the_umask(host, aws):
    host.succeed("steps: [{run: echo secret, capture: x}, {run: echo out}, {file: WORK/a/b, content: ''}]", umask=0o077)
    host.kill_everything()  # the guard goes on writing while it looks for a late stack
    files = [path for path in host.root.rglob("*") if path.is_file()]
    public = {path.name for path in files if path.stat().st_mode & stat.S_IROTH}
    assert {"status.json", "exit-code", "record.json", "steps.jsonl"} <= public
    assert not public & {
        "config.json",
        "request.json",
        "values.json",
        "credentials.json",
        "identity.json",
        "0002.log",
        "agent.jsonl",
    }
    assert [oct((host.work / name).stat().st_mode & 0o777) for name in ("a", "a/b")] == ["0o755", "0o644"]


def test_a_config_on_stdin_runs_with_a_log_that_is_json_and_a_console_that_is_plain(offline):
    result = offline.agent("run", "-", input=r"""steps: [{name: noisy, run: "printf '\\033[2J\\033[31mred\\n'"}]""")
    assert result.code == 0, result.output
    events = [json.loads(line) for line in offline.read_log().splitlines()]
    assert {"event": "step_succeeded", "step": "noisy", "level": "info"}.items() <= events[2].items()
    assert "noisy | \\x1b[2Jred" in result.stderr
    assert "\x1b" not in result.output
    assert offline.agent("logs").stdout == "==> noisy <==\n\\x1b[2Jred\n"


def test_logs_follow_ends_with_the_run(offline):
    offline.start("steps: [{name: a, run: echo one; touch $WORK/begun}, {wait: WORK/go}, {name: b, run: echo two}]")
    offline.wait_for_file("begun")
    follower = offline.spawn("logs", "--follow")
    assert follower.stdout.readline() == b"==> a <==\n"
    (offline.work / "go").touch()
    assert follower.stdout.read() == b"one\n==> b <==\ntwo\n"
    assert 'did you mean "b"?' in offline.agent("logs", "B").stderr


def test_status_imports_neither_boto3_nor_requests(offline):
    released.restore(offline, released.FOLDER / "0.1.0/succeeded/state")
    imports = offline.agent("status", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "agent.state.view" in imports
    assert not {"boto3", "botocore", "requests", "structlog", "yaml"} & {
        line.split()[-1] for line in imports.splitlines()
    }
