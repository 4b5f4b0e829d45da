"""`--after-cloud-init` beside whatever else the userdata does."""

import json
import os
import signal
import time
from types import SimpleNamespace

import pytest
from harness import until
from harness.cfn import cfn_signal
from harness.cloud_init import output_of, start_cloud_init
from harness.verdicts import FAILURE, SUCCESS, heard

from agent.host.layout import Layout
from agent.state.cfn_signals import WORDS, sent_by_userdata
from agent.tools.simulator import Fault, Hook

LINE = "bootstrap-agent run --after-cloud-init"
STAND_IN = "bootstrap-agent _stand_in"
HOLD = "touch $WORK/held; until [ -e $WORK/go ]; do sleep 0.05; done"
BAD_FILE = json.dumps("""('write_files', OSError('Unknown user or group: "app"'))""")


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
    assert (cloud_init.wait(), heard(aws), host.lines("ran")) == (0, SUCCESS, ["x"])
    assert [step["name"] for step in host.published()["steps"]] == ["cloud-init", "own"]
    host.cut_power()
    assert start_cloud_init(host, f"{LINE} now.yaml && touch $WORK/again").wait() == 0
    assert (host.lines("ran"), (host.work / "again").exists()) == (["x"], True)


def test_a_second_line_adds_its_flags(host, fleet):
    start_cloud_init(host, f"{LINE}; {LINE} --deadline 1s; {HOLD}")
    assert (heard(fleet), reason(host)["code"]) == (FAILURE, "deadline_exceeded")


def test_after_an_error_only_always_steps_run(host, fleet):
    host.config("steps: [{run: touch $WORK/ran}, {run: touch $WORK/always, always: true}]")
    start_cloud_init(host, f"{LINE} config.yaml", EARLIER_ERROR=BAD_FILE)

    assert heard(fleet) == FAILURE
    assert reason(host)["message"] == 'module write_files failed: Unknown user or group: "app"'
    assert [path.name for path in host.work.iterdir()] == ["always"]


def test_a_config_that_never_comes_is_a_failure(host, fleet):
    start_cloud_init(host, f"{LINE} absent.yaml")
    assert (heard(fleet), reason(host)["code"]) == (FAILURE, "config_missing")


def test_without_cloud_init_it_is_a_signalled_error(host, fleet):
    result = host.agent("run", "--after-cloud-init")
    assert (result.code, heard(fleet)) == (1, FAILURE)
    assert "cloud-init is not running in this boot" in result.output


def test_a_plain_run_keeps_its_verdict_and_warns(host, fleet):
    host.config("steps: []")
    start_cloud_init(host, f"bootstrap-agent run config.yaml; {LINE}", EARLIER_ERROR=BAD_FILE).wait()
    assert "the flag comes too late" in output_of(host)

    [warning] = host.published()["warnings"]
    assert heard(fleet) == SUCCESS
    assert "write_files" in warning and "--after-cloud-init" in warning and warning in output_of(host)


def test_a_plain_run_after_the_line_fails_the_launch_and_does_not_hang(host, fleet):
    host.config("steps: []")
    start_cloud_init(host, f"{LINE}; {HOLD}")
    host.wait_for_file("held")
    assert host.agent("run", "--detach", "config.yaml").code == 1  # as from a unit that the userdata has started
    assert (heard(fleet), reason(host)["code"]) == (FAILURE, "bad_usage")


@pytest.mark.parametrize("flag", ["", "--after-cloud-init"])
def test_an_images_launch_gives_way_to_the_userdatas_own(host, fleet, flag):
    # It cannot be read without the userdata's --var.
    set_up_image(host, "env: {WORD: '{{ vars.word }}'}\nsteps: [{run: 'echo $WORD >> $WORK/ran'}]")
    start_cloud_init(host, f"{STAND_IN}; bootstrap-agent run {flag} --var word=own; echo after >> $WORK/ran").wait()

    assert heard(fleet) == SUCCESS
    assert host.lines("ran") == (["after", "own"] if flag else ["own", "after"])


def test_a_run_that_comes_after_an_images_verdict_says_so(host, fleet):
    set_up_image(host)
    start_cloud_init(host, STAND_IN)
    assert heard(fleet) == SUCCESS

    result = host.run("steps: []")
    assert (result.code, "this config was not run" in result.stderr) == (1, True)


def test_the_stack_hears_nothing_more_from_a_userdata_that_sends_success_and_then_fails(host, fleet):
    start_cloud_init(host, f"{LINE}; {cfn_signal(fleet)}; exit 1")
    until(lambda: host.published_signals().get("cloudformation", "pending") != "pending")
    assert (heard(fleet), fleet.stack.signals) == (["SUCCESS", "ABANDON"], ["SUCCESS"])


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
    words = f"resource {stack.resource} in stack {stack.id} with unique ID {fleet.instance.id} and status FAILURE"
    log = "$BOOTSTRAP_AGENT_ROOT/var/log/cfn-init.log"
    start_cloud_init(host, f"echo '2020-01-02 03:04:05,678 [DEBUG] Signaling {words}' >> {log}; {LINE}")
    assert until(lambda: fleet.group.results) == [("bootstrap-launch", "ABANDON")]
    assert heard(fleet) == FAILURE


@pytest.mark.parametrize(("code", "expected"), [(0, SUCCESS), (1, FAILURE)])
def test_a_cfn_signal_with_its_own_id_and_time_zone_counts_once(host, fleet, code, expected):
    start_cloud_init(host, f"{LINE}; TZ=WEST+12 {cfn_signal(fleet, f'-e {code} --id web-1')}")
    until(lambda: host.published_signals().get("cloudformation") == "not_needed")
    assert (heard(fleet), fleet.stack.signals) == (expected, expected[:1])
    assert [call.params["UniqueId"] for call in fleet.calls if call.action == "SignalResource"] == ["web-1"]


OURS, BUILDERS = "i-0123456789abcdef0", "i-0fffffffffffffff1"


@pytest.mark.parametrize(
    ("sender", "stamp", "last_write", "counts"),
    [
        (OURS, -1000, -1000, True),
        (BUILDERS, 0.01, 0.01, True),  # this boot spoke for another instance
        (BUILDERS, -4, 0.01, False),
        (BUILDERS, 5, 0.01, False),  # stamped in a zone to the east
        ("web-1", -12, 0.01, True),
        ("web-1", 14, 0.01, True),
        ("web-1", -30, 0.01, False),
        ("web-1", 5, -4, False),
    ],
)
def test_a_logged_signal_is_told_from_the_image_builders(tmp_path, sender, stamp, last_write, counts):
    """The times are in hours since the boot."""
    layout, booted_at = Layout(str(tmp_path)), time.time() - 600
    layout.cfn_log.parent.mkdir(parents=True)
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(booted_at + stamp * 3600))
    layout.cfn_log.write_text(f"{when},000 [DEBUG] {WORDS.format('Group', 'web', sender, 'FAILURE')}\n")
    os.utime(layout.cfn_log, (booted_at, booted_at + last_write * 3600))
    launch = SimpleNamespace(started_at=booted_at + 20, uptime=20, instance_id="")
    assert bool(sent_by_userdata(layout, launch, lambda: OURS)) == counts


def test_clean_leaves_no_signal_of_the_builders(offline):
    log = Layout(str(offline.root)).cfn_log
    log.parent.mkdir(parents=True)
    log.write_text(f"2020-01-02 03:04:05,678 [DEBUG] {WORDS.format('Group', 'web', 'builder', 'SUCCESS')}\n")
    assert (offline.agent("clean").code, log.exists()) == (0, False)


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
