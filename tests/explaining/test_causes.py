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


def explained(host, fleet):
    assert heard(fleet) == FAILURE
    host.kill_everything()
    shutil.rmtree(host.root)
    result = host.agent("fleet", URL, fleet.instance.id, env=fleet.user_credentials)
    assert result.code == 0, result.output
    ours = re.sub(r"(?m)^  \|.*", "", result.stdout)
    assert not any(words in ours for words in ("pending", "next:", "bootstrap-agent status", "is kept"))
    return result.stdout


def uploaded(fleet, name):
    return fleet.s3.get("logs", f"boot/{fleet.instance.id}/{name}").decode()


def run(host, *steps, **options):
    assert host.run({"steps": steps}, "--evidence", URL, **options).code == 1


def failing_line(host, fleet):
    run(host, {"run": 'echo one\ngrep -q ready "$WORK/absent"\necho never'})
    return 'exit 2 at line 2: grep -q ready "$WORK/absent"'


def hang(host, fleet):
    script = 'sh -c "sleep 600" "$SECRET" | cat'
    run(host, {"run": script, "env": {"SECRET": "{{ secret('db', 'password') }}"}, "timeout": "2s"})
    return "; still running: ", "| [still running: sleep 600]"


def denied_object(host, fleet):
    fleet.s3.put("releases", "app.tgz", b"")
    fleet.inject(Fault("deny", "s3", "GetObject", when=lambda call: call.params["Bucket"] == "releases"))
    run(host, {"fetch": "s3://releases/app.tgz", "to": "WORK/app"})
    return "cannot read s3://releases/app.tgz: AccessDenied"


def full_disk(host, fleet):
    program = [word for word in in_namespaces("mount -t tmpfs -o size=1m none $WORK", COMMAND) if word != "--net"]
    run(host, {"run": "head -c 2000000 /dev/zero >$WORK/big 2>/dev/null"}, program=program)
    return f"a disk is full:\n  | {host.work} has 0 of 1 MiB free"


def out_of_memory(host, fleet):
    """The kernel's words are a stand-in here. tests/power has a real kill."""
    (host.root / "dev").mkdir(parents=True)
    at, words = int((time.monotonic() + 3600) * 1e6), "Out of memory: Killed process"
    (host.root / "dev/kmsg").write_text(f"3,1,5,-;{words} 7 (earlier)\n3,2,{at},-;{words} 9 (java)\n")
    run(host, {"run": "kill -KILL $$"})
    return f"the kernel:\n  | {words} 9 (java)"


def cloud_init_module(host, fleet):
    error = json.dumps("('write_files', OSError('Unknown user or group: app'))")
    start_cloud_init(host, f"bootstrap-agent run --after-cloud-init --evidence {URL}", EARLIER_ERROR=error)
    return "module write_files failed: Unknown user or group: app"


def config_that_cannot_be_read(host, fleet):
    assert host.agent("run", "s3://logs/absent.yaml", "--evidence", URL).code == 1
    return "cannot read s3://logs/absent.yaml"


def value_that_is_not_json(host, fleet):
    fleet.parameters.put("/app/ports", "80, 443")
    run(host, {"file": "WORK/x", "content": "{{ '[1]' | from_json }} {{ ssm('/app/ports') | from_json }}"})
    return "from_json: ssm:/app/ports is not JSON"


def expression_out_of_memory(host, fleet):
    run(host, {"file": "WORK/x", "content": "{{ 'x' * 2 ** 60 }}"})
    return "{{ 'x' * 2 ** 60 }} ran out of memory"


def killed_runner(host, fleet):
    """The guard has never seen the secret, and must mask it even so."""
    step = {"name": "slow", "run": 'echo "as $P" | tee $WORK/app.log; touch $WORK/held; sleep 600'}
    step["env"] = {"P": "{{ secret('db', 'password') }}"}
    runner = host.start({"evidence": {"to": URL, "files": ["WORK/*.log"]}, "steps": [step]})
    host.wait_for_file("held")
    os.kill(runner.pid, signal.SIGKILL)
    heard(fleet)
    assert f"==> {host.work}/app.log <==\nas ***" in uploaded(fleet, "diagnostics.txt")
    return 'error (runner_died): step "slow"'


@pytest.mark.parametrize(
    "cause",
    [
        *(failing_line, hang, denied_object, full_disk, out_of_memory, cloud_init_module),
        *(config_that_cannot_be_read, value_that_is_not_json, expression_out_of_memory, killed_runner),
    ],
)
def test_the_cause_outlives_the_instance(host, fleet, cause):
    """tests/boot has one more: a daemon that dies."""
    expected = cause(host, fleet)
    shown = explained(host, fleet)
    assert all(words in shown for words in ([expected] if isinstance(expected, str) else expected)), shown
    assert not any(PASSWORD.encode() in fleet.s3.get("logs", key) for key in fleet.s3.keys("logs"))


def test_one_key_of_a_secret_masks_no_other_and_a_hung_file_holds_up_nothing(host, fleet):
    os.mkfifo(host.work / "pipe.log")
    (host.root / "var/log").mkdir(parents=True)
    os.mkfifo(host.root / "var/log/cloud-init-output.log")
    step = {"run": 'echo "/var/lib/postgresql/16/main $P"; exit 1', "env": {"P": "{{ secret('db', 'password') }}"}}
    host.start({"evidence": {"to": URL, "files": ["WORK/*.log"]}, "steps": [step]})

    assert "| /var/lib/postgresql/16/main ***" in explained(host, fleet)
    assert "left out, as it took over" in uploaded(fleet, "diagnostics.txt")


def test_what_cannot_be_masked_is_left_out(host, fleet):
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

    assert "a value that was made from a secret is not JSON" in explained(host, fleet)
    assert not any(b"hidden" in fleet.s3.get("logs", key) for key in fleet.s3.keys("logs"))


def test_a_role_from_the_first_release_still_leaves_a_failure_that_is_shown(host, fleet):
    fleet.inject(Fault("deny", "s3", "PutObject", when=lambda call: "runs/" in call.params["Key"]))
    run(host, {"name": "migrate", "run": "exit 3"})
    assert host.published_signals()["evidence"] == "delivered"

    [cause] = json.loads(host.agent("fleet", URL, "--json", env=fleet.user_credentials).stdout)["causes"]
    assert (cause["step"], cause["instances"]) == ("migrate", [fleet.instance.id])


def test_a_good_boots_line_comes_after_the_signals_and_its_loss_fails_nothing(host, fleet):
    fleet.inject(Fault("deny", "s3", "PutObject"))
    assert host.run({"evidence": {"to": URL, "successes": True}, "steps": []}).code == 0
    actions = [call.action for call in fleet.calls]
    assert actions.index("PutObject") > max(map(actions.index, ("SignalResource", "CompleteLifecycleAction")))
    until(lambda: "line_not_written" in host.read_log())
