"""The cause of a failure is in what `fleet URL INSTANCE_ID` prints, once the instance has gone."""

import json
import os
import re
import shutil
import signal
import time

import pytest
from harness import COMMAND, until
from harness.cloud_init import start_cloud_init
from harness.one_run import in_namespaces
from harness.verdicts import FAILURE, heard

from agent.tools.simulator import Fault

URL = "s3://logs/boot/"
PASSWORD = "correct-horse"


@pytest.fixture(autouse=True)
def bucket(fleet):
    fleet.s3.create("logs")
    fleet.secrets.put("db", json.dumps({"password": PASSWORD, "engine": "postgres", "dbname": "main"}, indent=1))


def assert_still_true_later(text):
    """The text must hold nothing that is true only while the instance is there."""
    without_step_output = re.sub(r"(?m)^  \|.*", "", text)
    for phrase in ("pending", "next:", "bootstrap-agent status", "is kept"):
        assert phrase not in without_step_output


@pytest.fixture
def explain(host, fleet, fleet_on_copy):
    """Waits for the failure, ends the instance, and returns what `fleet` then says of it."""

    def explain():
        assert heard(fleet) == FAILURE
        host.kill_everything()
        shown = fleet_on_copy(fleet.instance.id).out
        assert_still_true_later(shown)
        return shown

    return explain


def uploaded(fleet, name):
    return fleet.s3.get("logs", f"boot/{fleet.instance.id}/{name}").decode()


def run(host, *steps, **options):
    assert host.run({"steps": steps}, "--evidence", URL, **options).code == 1


def test_a_line_that_the_kernel_killed_is_shown_from_s3(host, fleet):
    """The kernel's log is a stand-in here. tests/power has a real kill."""
    (host.root / "dev").mkdir(parents=True)
    killed = "Out of memory: Killed process"
    microseconds = int((time.monotonic() + 3600) * 1e6)
    (host.root / "dev/kmsg").write_text(f"3,1,5,-;{killed} 7 (earlier)\n3,2,{microseconds},-;{killed} 9 (java)\n")
    run(host, {"run": "echo one\nsh -c 'kill -KILL $$' \"$WORK/java\"\necho never"})
    assert heard(fleet) == FAILURE
    host.kill_everything()
    shutil.rmtree(host.root)

    result = host.agent("fleet", URL, fleet.instance.id, env=fleet.user_credentials)

    assert result.code == 0, result.output
    shown = result.stdout
    assert_still_true_later(shown)
    assert "exit 137 at line 2: sh -c 'kill -KILL $$' \"$WORK/java\"" in shown
    assert f"the kernel:\n  | {killed} 9 (java)" in shown


# Each of the next functions makes a launch fail in one way, and returns the texts that must then explain it.


def hang(host, fleet):
    script = 'sh -c "sleep 600" "$SECRET" | cat'
    run(host, {"run": script, "env": {"SECRET": "{{ secret('db', 'password') }}"}, "timeout": "2s"})
    return ["; still running: ", "sleep"]


def full_disk(host, fleet):
    program = [word for word in in_namespaces("mount -t tmpfs -o size=1m none $WORK", COMMAND) if word != "--net"]
    run(host, {"run": "head -c 2000000 /dev/zero >$WORK/big 2>/dev/null"}, program=program)
    return [f"a disk is full:\n  | {host.work} has 0 of 1 MiB free"]


def cloud_init_module(host, fleet):
    error = json.dumps("('write_files', OSError('Unknown user or group: app'))")
    start_cloud_init(host, f"bootstrap-agent run --after-cloud-init --evidence {URL}", EARLIER_ERROR=error)
    return ["module write_files failed: Unknown user or group: app"]


def config_that_cannot_be_read(host, fleet):
    result = host.agent("run", "s3://logs/absent.yaml", "--evidence", URL)
    assert result.code == 1, result.output
    assert result.output.count("s3://logs/absent.yaml: NoSuchKey") == 1, result.output
    assert host.status()["state"] == "failed"
    assert host.marker() == "1\n"
    return ["cannot read s3://logs/absent.yaml"]


def killed_runner(host, fleet):
    """The guard has never seen the secret, and must mask it even so."""
    step = {"name": "slow", "run": 'echo "as $P" | tee $WORK/app.log; touch $WORK/held; sleep 600'}
    step["env"] = {"P": "{{ secret('db', 'password') }}"}
    runner = host.start({"evidence": {"to": URL, "files": ["WORK/*.log"]}, "steps": [step]})
    host.wait_for_file("held")
    os.kill(runner.pid, signal.SIGKILL)
    heard(fleet)
    assert f"==> {host.work}/app.log <==\nas ***" in uploaded(fleet, "diagnostics.txt")
    return ['error (runner_died): step "slow"']


@pytest.mark.parametrize("cause", [hang, full_disk, cloud_init_module, config_that_cannot_be_read, killed_runner])
def test_the_cause_outlives_the_instance(host, fleet, explain, cause):
    """tests/boot has one more: a daemon that dies."""
    expected = cause(host, fleet)
    shown = explain()
    for text in expected:
        assert text in shown
    assert not any(PASSWORD.encode() in fleet.s3.get("logs", key) for key in fleet.s3.keys("logs"))


def test_one_key_of_a_secret_masks_no_other(host, explain):
    step = {"run": 'echo "/var/lib/postgresql/16/main $P"; exit 1', "env": {"P": "{{ secret('db', 'password') }}"}}
    host.start({"evidence": URL, "steps": [step]})

    assert "| /var/lib/postgresql/16/main ***" in explain()


def test_a_file_that_hangs_holds_up_nothing(host, fleet, explain):
    os.mkfifo(host.work / "pipe.log")
    (host.root / "var/log").mkdir(parents=True)
    os.mkfifo(host.root / "var/log/cloud-init-output.log")
    host.start({"evidence": {"to": URL, "files": ["WORK/*.log"]}, "steps": [{"run": "echo last words; exit 1"}]})

    assert "| last words" in explain()
    assert "left out, as it took over" in uploaded(fleet, "diagnostics.txt")


def test_what_cannot_be_masked_is_left_out(host, fleet, explain):
    fleet.secrets.put("encoded", "cGFzcz1oaWRkZW4=")
    steps = [
        {"run": "echo $WORD > $WORK/app.log", "env": {"WORD": "hidden"}, "sensitive": True},
        {"run": "test -e $WORK/held || { touch $WORK/held; sleep 600; }", "retries": 1},
        {"file": "WORK/x", "content": "{{ secret('encoded') | b64decode | from_json }}"},
    ]
    host.start({"evidence": {"to": URL, "files": ["WORK/app.log"]}, "steps": steps})
    host.wait_for_file("held")
    host.cut_power()
    host.agent("resume")

    assert "a value that was made from a secret is not JSON" in explain()
    assert not any(b"hidden" in fleet.s3.get("logs", key) for key in fleet.s3.keys("logs"))


def test_a_role_from_the_first_release_still_leaves_a_failure_that_is_shown(host, fleet):
    fleet.inject(Fault("deny", "s3", "PutObject", when=lambda call: "runs/" in call.params["Key"]))
    run(host, {"name": "migrate", "run": "exit 3"})
    assert host.published_signals()["evidence"] == "delivered"

    [cause] = json.loads(host.agent("fleet", URL, "--json", env=fleet.user_credentials).stdout)["causes"]
    assert cause["step"] == "migrate"
    assert cause["instances"] == [fleet.instance.id]


def test_a_good_boots_line_comes_after_the_signals_and_its_loss_fails_nothing(host, fleet):
    fleet.inject(Fault("deny", "s3", "PutObject"))
    assert host.run({"evidence": {"to": URL, "successes": True}, "steps": []}).code == 0
    actions = [call.action for call in fleet.calls]
    assert actions.index("PutObject") > actions.index("SignalResource")
    assert actions.index("PutObject") > actions.index("CompleteLifecycleAction")
    until(lambda: "line_not_written" in host.read_log())
