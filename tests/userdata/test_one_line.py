"""`--after-cloud-init` beside whatever else the userdata does."""

import json
import os
import re
import signal
import time

import pytest
from harness import until
from harness.cfn import cfn_signal
from harness.cloud_init import output_of, start_cloud_init
from harness.verdicts import FAILURE, SUCCESS, heard

from agent.host.layout import Layout
from agent.state.cfn_signals import SIGNAL_LOG_LINE
from agent.tools.simulator import Fault, Hook

LINE = "bootstrap-agent run --after-cloud-init"
STAND_IN = "bootstrap-agent _stand_in"
HOLD = "touch $WORK/held; until [ -e $WORK/go ]; do sleep 0.05; done"
BAD_FILE = json.dumps("""('write_files', OSError('Unknown user or group: "app"'))""")
ASKS_FOR_A_FILE = {"write_files": [{"path": "/etc/app.conf", "owner": "app"}]}


def reason(host):
    return until(lambda: host.published().get("reason"))


def set_up_image(host, config=None):
    settings = host.root / "etc/bootstrap-agent"
    settings.mkdir(parents=True)
    (settings / "after-cloud-init.json").write_text('{"builder": "i-builder"}')
    if config:
        (settings / "config.yaml").write_text(config)


def test_a_config_that_the_userdata_writes_later_gives_its_settings_at_once_and_its_steps_at_the_end(host, aws):
    aws.add_stack()
    aws.add_group(hooks=[Hook("launching", heartbeat_timeout=60)])
    late = """
        signals: {lifecycle: {hook: launching}}
        steps: [{name: own, run: 'test -e $WORK/last && echo x >> $WORK/ran', needs: []}]
    """
    host.config(late, "late.yaml")
    planned = f"until grep -qs cloud_init {host.state}/runs/launch/steps.jsonl; do sleep 0.05; done"
    userdata = f"{LINE} now.yaml; {LINE}; {planned}; cp late.yaml now.yaml; {HOLD}; touch $WORK/last"
    cloud_init = start_cloud_init(host, userdata)
    until(lambda: aws.group.heartbeats)
    assert host.published()["state"] == "running"

    (host.work / "go").touch()
    assert cloud_init.wait() == 0
    assert heard(aws) == SUCCESS
    assert host.lines("ran") == ["x"]
    assert [step["name"] for step in host.published()["steps"]] == ["cloud-init", "own"]
    host.cut_power()
    assert start_cloud_init(host, f"{LINE} now.yaml && touch $WORK/again", at_every_boot=True).wait() == 0
    assert host.lines("ran") == ["x"]
    assert (host.work / "again").exists()


def test_a_second_line_adds_its_flags(host, fleet):
    start_cloud_init(host, f"{LINE}; {LINE} --deadline 1s; {HOLD}")
    assert heard(fleet) == FAILURE
    assert reason(host)["code"] == "deadline_exceeded"


def test_after_an_error_only_always_steps_run(host, fleet):
    host.config("steps: [{run: touch $WORK/ran}, {run: touch $WORK/always, always: true}]")
    start_cloud_init(host, f"{LINE} config.yaml", EARLIER_ERROR=BAD_FILE)

    assert heard(fleet) == FAILURE
    assert reason(host)["message"] == 'module write_files failed: Unknown user or group: "app"'
    assert [path.name for path in host.work.iterdir()] == ["always"]


def test_a_config_that_never_comes_is_a_failure(host, fleet):
    start_cloud_init(host, f"{LINE} absent.yaml")
    assert heard(fleet) == FAILURE
    assert reason(host)["code"] == "config_missing"


def test_without_cloud_init_it_is_a_signalled_error(host, fleet):
    result = host.agent("run", "--after-cloud-init")
    assert result.code == 1
    assert heard(fleet) == FAILURE
    assert "cloud-init is not running in this boot" in result.output


def test_a_plain_run_only_warns_of_an_error_in_what_the_image_asked_for(host, fleet):
    host.config("steps: []")
    start_cloud_init(host, f"bootstrap-agent run config.yaml; {LINE}", EARLIER_ERROR=BAD_FILE).wait()
    assert "the flag comes too late" in output_of(host)

    [warning] = host.published()["warnings"]
    assert heard(fleet) == SUCCESS
    assert "write_files" in warning
    assert warning in output_of(host)


@pytest.mark.parametrize(("flags", "expected"), [("", FAILURE), ("--ignore write-files", SUCCESS)])
def test_a_plain_run_fails_for_an_error_in_what_the_userdata_asked_for(host, fleet, flags, expected):
    host.config("steps: []")
    userdata = f"bootstrap-agent run config.yaml {flags}"
    start_cloud_init(host, userdata, config=ASKS_FOR_A_FILE, EARLIER_ERROR=BAD_FILE).wait()

    assert heard(fleet) == expected
    assert "module write_files failed" in output_of(host)


def test_a_cfn_signal_in_a_step_cannot_call_a_failed_userdata_a_success(host, fleet):
    host.config(json.dumps({"steps": [{"run": cfn_signal(fleet, "-e 0")}]}))
    start_cloud_init(host, "bootstrap-agent run config.yaml", config=ASKS_FOR_A_FILE, EARLIER_ERROR=BAD_FILE).wait()

    assert heard(fleet) == FAILURE
    assert fleet.stack.signals == ["FAILURE"]


def test_a_step_whose_own_cfn_signal_sends_failure_fails_the_launch(host, fleet):
    step = {"run": f"#!/bin/sh\nfalse\n{cfn_signal(fleet, '-e $?')}\n"}
    assert host.run(json.dumps({"steps": [step]})).code == 1
    assert heard(fleet) == FAILURE
    assert fleet.stack.signals == ["FAILURE"]


def test_the_line_and_then_a_wait_for_its_verdict_is_an_error_at_once(host, fleet):
    start_cloud_init(host, f"{LINE}; bootstrap-agent status --wait; echo $? >$WORK/code").wait()

    assert host.lines("code") == ["2"]
    assert "would never end" in output_of(host)


def test_a_script_that_calls_run_gets_an_error_at_once(host, fleet):
    assert host.run("#!/bin/sh\nbootstrap-agent run\n").code == 1
    assert heard(fleet) == FAILURE
    assert "`run` was called by a step" in host.agent("status").stdout


def test_the_advice_of_run_again_after_the_line_works(host, fleet):
    start_cloud_init(host, f"{LINE}; test -e $WORK/mended").wait()
    assert heard(fleet) == FAILURE
    (host.work / "mended").touch()

    advice = re.search("`bootstrap-agent (run --again .*?)`", host.agent("run", "--again").stderr)
    assert host.agent(*advice[1].split()).code == 0


def test_a_plain_run_after_the_line_fails_the_launch_and_does_not_hang(host, fleet):
    host.config("steps: []")
    start_cloud_init(host, f"{LINE}; {HOLD}")
    host.wait_for_file("held")
    assert host.agent("run", "--detach", "config.yaml").code == 1  # A unit of the userdata might do this.
    assert heard(fleet) == FAILURE
    assert reason(host)["code"] == "bad_usage"


@pytest.mark.parametrize("flag", ["", "--after-cloud-init"])
def test_an_images_launch_gives_way_to_the_userdatas_own(host, fleet, flag):
    # It cannot be read without the userdata's --var.
    set_up_image(host, "env: {WORD: '{{ vars.word }}'}\nsteps: [{run: 'echo $WORD >> $WORK/ran'}]")
    start_cloud_init(host, f"{STAND_IN}; bootstrap-agent run {flag} --var word=own; echo after >> $WORK/ran").wait()

    assert heard(fleet) == SUCCESS
    assert host.lines("ran") == (["after", "own"] if flag else ["own", "after"])


@pytest.mark.parametrize("flag", ["", "--after-cloud-init"])
def test_an_images_config_does_not_silence_the_userdatas_own(host, fleet, flag):
    set_up_image(host, "signals: {cloudformation: false}")
    host.config("steps: []", "own.yaml")
    planned = f"until grep -qs cloud_init {host.state}/runs/launch/steps.jsonl; do sleep 0.05; done"
    start_cloud_init(host, f"{STAND_IN}; {planned}; bootstrap-agent run {flag} own.yaml").wait()

    assert heard(fleet) == SUCCESS


def test_a_run_that_comes_after_an_images_verdict_says_so(host, fleet):
    set_up_image(host)
    start_cloud_init(host, STAND_IN)
    assert heard(fleet) == SUCCESS

    result = host.run("steps: []")
    assert result.code == 1
    assert "this config was not run" in result.stderr


def test_the_stack_hears_nothing_more_from_a_userdata_that_sends_success_and_then_fails(host, fleet):
    start_cloud_init(host, f"{LINE}; {cfn_signal(fleet)}; exit 1")
    until(lambda: host.published_signals().get("cloudformation", "pending") != "pending")
    assert heard(fleet) == ["SUCCESS", "ABANDON"]
    assert fleet.stack.signals == ["SUCCESS"]


def test_a_failure_that_the_stack_refuses_still_fails_the_launch(host, aws):
    """As at every scale-out, which is why userdata has the `|| true`."""
    aws.add_stack(waiting=False)
    aws.add_group(hooks=[Hook("bootstrap-launch")])
    start_cloud_init(host, f"{LINE}; false; {cfn_signal(aws, '-e $?')} || true")
    assert until(lambda: aws.group.results) == [("bootstrap-launch", "ABANDON")]


def test_what_awss_own_cfn_signal_logged_counts_too(host, fleet):
    """Its time is off, so only the instance's id tells it from a line of the image's builder, and IMDS is late."""
    fleet.inject(Fault("slow", "imds", delay=2, times=2))
    stack = fleet.stack
    signal_text = f"resource {stack.resource} in stack {stack.id} with unique ID {fleet.instance.id} and status FAILURE"
    log = "$BOOTSTRAP_AGENT_ROOT/var/log/cfn-init.log"
    start_cloud_init(host, f"echo '2020-01-02 03:04:05,678 [DEBUG] Signaling {signal_text}' >> {log}; {LINE}")
    assert until(lambda: fleet.group.results) == [("bootstrap-launch", "ABANDON")]
    assert heard(fleet) == FAILURE


@pytest.mark.parametrize(("code", "expected"), [(0, SUCCESS), (1, FAILURE)])
def test_a_cfn_signal_with_its_own_id_and_time_zone_counts_once(host, fleet, code, expected):
    start_cloud_init(host, f"{LINE}; TZ=WEST+12 {cfn_signal(fleet, f'-e {code} --id web-1')}")
    until(lambda: host.published_signals().get("cloudformation") == "not_needed")
    assert heard(fleet) == expected
    assert fleet.stack.signals == expected[:1]
    assert [call.params["UniqueId"] for call in fleet.calls if call.action == "SignalResource"] == ["web-1"]


@pytest.mark.parametrize("status", ["SUCCESS", "FAILURE"])
def test_a_signal_that_the_images_builder_left_is_not_this_instances(host, fleet, status):
    log = Layout(str(host.root)).cfn_log
    log.parent.mkdir(parents=True)
    signal_text = SIGNAL_LOG_LINE.format(fleet.stack.resource, fleet.stack.name, "builder", status)
    log.write_text(f"{time.strftime('%Y-%m-%d %H:%M:%S')},000 [DEBUG] {signal_text}\n")

    start_cloud_init(host, LINE)

    assert heard(fleet) == SUCCESS
    assert fleet.stack.signals == ["SUCCESS"]


def test_clean_leaves_no_signal_of_the_builders(offline):
    log = Layout(str(offline.root)).cfn_log
    log.parent.mkdir(parents=True)
    log.write_text(f"2020-01-02 03:04:05,678 [DEBUG] {SIGNAL_LOG_LINE.format('Group', 'web', 'builder', 'SUCCESS')}\n")
    assert offline.agent("clean").code == 0
    assert not log.exists()


def test_cfn_signal_cannot_contradict_a_launch_that_has_failed(host, fleet):
    cloud_init = start_cloud_init(host, f"{LINE}; {HOLD}; {cfn_signal(fleet)}")
    host.wait_for_file("held")
    until(lambda: host.published()["steps"])
    os.kill(*host.processes("_run"), signal.SIGKILL)
    assert heard(fleet) == FAILURE

    (host.work / "go").touch()
    cloud_init.wait()
    assert heard(fleet) == FAILURE
    assert "the launch has failed already" in output_of(host)
