"""The promise: whatever happens to the agent, each listener hears one verdict."""

import json
import os
import signal
import subprocess

import pytest
from harness import until
from harness.installation import Installation
from harness.verdicts import FAILURE, SUCCESS, heard
from simulation.life import Life, fault
from simulation.setup import Step

from agent.tools.simulator import Fault

HOLD = "steps: [{name: done, run: echo x >> $WORK/done}, {name: hold, run: 'touch $WORK/held; sleep 600'}]"
GATE = "steps: [{run: touch $WORK/held}, {wait: WORK/go}]"


def assert_hold_failed(host, fleet, code):
    assert heard(fleet) == FAILURE
    until(lambda: not host.processes())  # The step and the guard are gone too.
    reason = host.status()["reason"]
    assert (reason["code"], reason["step"], host.marker()) == (code, "hold", "1\n")


def test_a_term_to_the_runners_group_is_a_signalled_failure(host, fleet):
    runner = host.start(HOLD)
    host.wait_for_file("held")
    os.killpg(runner.pid, signal.SIGTERM)
    assert_hold_failed(host, fleet, "terminated")


def test_a_frozen_runner_is_killed_after_its_deadline_and_the_failure_is_signalled(host, fleet):
    runner = host.start(HOLD, "--deadline", "20")
    host.wait_for_file("held")
    os.killpg(runner.pid, signal.SIGSTOP)
    assert_hold_failed(host, fleet, "deadline_exceeded")


def test_a_killed_guard_is_replaced_by_one_that_signals_a_kill_of_the_runners_group(host, fleet):
    runner = host.start(HOLD)
    host.wait_for_file("held")
    (first,) = host.processes("_guard")
    os.kill(first, signal.SIGKILL)
    until(lambda: set(host.processes("_guard")) - {first})
    os.killpg(runner.pid, signal.SIGKILL)
    assert_hold_failed(host, fleet, "runner_died")


def test_with_both_dead_the_status_is_failed_and_the_next_run_sends_it(host, fleet):
    host.start(HOLD)
    host.wait_for_file("held")
    host.kill_everything()
    assert host.agent("status").code == 1
    assert host.run(HOLD).code == 1
    assert (heard(fleet), host.lines("done")) == (FAILURE, ["x"])


def test_a_step_that_ignores_term_is_killed_and_always_steps_still_run(host, fleet):
    reason = host.fail(
        """
        steps:
          - {name: stubborn, run: "trap '' TERM; sleep 600 & wait; sleep 600", timeout: 3}
          - {run: touch $WORK/skipped}
          - {run: touch $WORK/always, always: true}
        """
    )
    assert (reason["code"], reason["step"]) == ("step_timeout", "stubborn")
    assert sorted(path.name for path in host.work.iterdir()) == ["always"]
    assert (heard(fleet), host.processes("sleep")) == (FAILURE, [])


def test_always_steps_run_past_the_deadline(offline):
    reason = offline.fail("deadline: 9\nsteps: [{wait: WORK/never}, {run: sleep 1; touch $WORK/always, always: true}]")
    assert reason["code"] == "deadline_exceeded"
    assert (offline.work / "always").exists()


@pytest.mark.parametrize("ending", ["exit 3", "kill -9 $PPID"], ids=["failing", "killed"])
def test_a_step_may_remove_the_agents_own_packages(host, fleet, ending):
    """The agent runs from links to its packages, with nothing else on its path, and the step removes the links."""
    installation = Installation(host)
    packages = installation.packages
    fleet.instance.tags_in_imds = False
    fleet.s3.create("logs")
    script = f"find {packages} -maxdepth 1 -type l -delete; {ending}"

    host.run({"evidence": "s3://logs/", "steps": [{"run": script}]}, program=installation.program)

    assert heard(fleet) == FAILURE
    assert not (packages / "boto3").exists()
    assert f"{fleet.instance.id}/status.json" in fleet.s3.keys("logs")


def test_a_success_that_cannot_be_stored_is_a_failure(host, fleet):
    # A file in place of the directory refuses every write, to root too.
    # The runner may be writing there at that very moment, so it can take more than one try.
    script = f"until rm -rf {host.state} && touch {host.state} && test -f {host.state}; do :; done"
    assert host.run({"steps": [{"run": script}]}).code == 1
    assert heard(fleet) == FAILURE
    assert host.status()["reason"]["code"] == "state_unwritable"


def start_and_lose_imds(host, fleet):
    runner = host.start(GATE)
    until(lambda: {"hooks", "stack"} <= host.found().keys())
    host.wait_for_file("held")
    fleet.inject(Fault("reset", "imds"))
    return runner


def test_the_runners_signals_outlast_imds(host, fleet):
    start_and_lose_imds(host, fleet)
    (host.work / "go").touch()
    assert heard(fleet) == SUCCESS


def test_the_guards_signals_outlast_imds(host, fleet):
    runner = start_and_lose_imds(host, fleet)
    runner.kill()
    assert heard(fleet) == FAILURE


def test_the_guard_goes_on_through_an_outage_that_outlasts_the_runner(host, fleet):
    fleet.inject(Fault("error", "cloudformation"))
    runner = host.start("steps: []")
    until(lambda: any(call.action == "SignalResource" for call in fleet.calls))
    assert fleet.group.results == [("bootstrap-launch", "CONTINUE")]
    runner.terminate()
    assert runner.wait() == 5
    assert host.status()["state"] == "succeeded"
    fleet.clear_faults()
    assert heard(fleet) == SUCCESS
    until(lambda: not host.processes())
    assert host.signals()["cloudformation"] == "delivered"


def test_a_power_cut_resumes_from_the_saved_config_and_keeps_captures(host, fleet):
    # The second step's default name holds the proxy's password. The journal must open, however that is masked.
    host.start(
        """
        env: {HTTPS_PROXY: "http://user:sesame@127.0.0.1:9"}
        steps:
          - {name: once, run: "echo x >> $WORK/once; echo token-1", capture: token}
          - {run: "echo sesame; test -e $WORK/held || { touch $WORK/held; sleep 600; }", retries: 1}
          - {file: WORK/out, content: "{{ vars.token }}"}
        """
    )
    host.wait_for_file("held")
    host.cut_power()
    (host.directory / "config.yaml").unlink()
    assert host.agent("status").code == 3

    result = host.agent("resume")

    assert result.code == 0, result.output
    assert (heard(fleet), host.lines("once"), host.lines("out")) == (SUCCESS, ["x"], ["token-1"])
    status = host.status()
    once, cut, _ = status["steps"]
    assert (once["changed"], cut["attempts"], status["boots"]) == (True, 2, 2)
    assert "sesame" not in cut["name"]


@pytest.fixture
def cut_off_run(host, fleet):
    """The directory of a launch that a power cut has ended in its second step."""
    host.start(HOLD)
    host.wait_for_file("held")
    host.cut_power()
    return host.state / "runs/launch"


def assert_resume_fails_and_repeats_nothing(host, fleet, code):
    assert host.agent("resume").code == 1
    assert heard(fleet) == FAILURE
    assert host.lines("done") == ["x"]
    assert host.status()["reason"]["code"] == code


def test_a_cut_off_command_with_no_retries_is_a_failure(host, fleet, cut_off_run):
    assert_resume_fails_and_repeats_nothing(host, fleet, "interrupted")


def test_a_run_that_is_cut_off_in_its_fifth_boot_is_a_failure(host, fleet, cut_off_run):
    path = cut_off_run / "record.json"
    record = json.loads(path.read_text())
    path.write_text(json.dumps({**record, "boots": 5}))
    assert_resume_fails_and_repeats_nothing(host, fleet, "too_many_boots")


@pytest.mark.parametrize("name", ["record.json", "steps.jsonl", "config.json", "request.json"])
def test_a_cut_off_run_with_a_torn_file_is_a_failure_never_a_fresh_start(host, fleet, cut_off_run, name):
    (cut_off_run / name).write_text('{"torn')
    assert_resume_fails_and_repeats_nothing(host, fleet, "state_unreadable")


@pytest.mark.parametrize(
    ("cuts", "told", "code"),
    [(4, ["hook success", "stack success"], None), (5, ["stack failure", "hook failure"], "too_many_boots")],
)
def test_a_loop_of_power_cuts_ends_in_a_failure_at_the_sixth_boot(cuts, told, code):
    power_cuts = [fault("power cut", 5 + 20 * number) for number in range(cuts)]

    life = Life(0, *power_cuts, steps=[Step("slow", 30, retries=99)])

    reason = life.world.disk.record("launch").reason
    assert (reason.code if reason else None) == code
    assert life.ran == ["slow"] * 5
    assert life.heard == told


def test_damage_after_a_success_sends_nothing_and_removes_nothing(host, fleet):
    host.succeed("steps: []")
    host.cut_power()
    (host.state / "runs/launch/record.json").write_text("[]")
    assert host.agent("status").code == 1
    assert host.run("steps: []").code == 1
    assert (heard(fleet), fleet.group.health) == (SUCCESS, [])
    assert len(list(host.state.glob("runs/launch.damaged-*"))) == 1


def test_state_baked_in_by_another_instance_counts_as_never_ran(host, aws):
    config = "signals: {codedeploy: {marker: WORK/marker}}\nsteps: [{run: echo x >> $WORK/ran}]"
    host.succeed(config)
    host.cut_power()
    aws.instance.id = "i-0fffffffffffffff1"
    aws.add_stack()

    assert host.agent("resume").code == 0
    assert (host.marker(), (host.work / "marker").exists(), aws.stack.signals) == (None, False, [])
    host.succeed(config)
    assert (host.lines("ran"), aws.stack.signals) == (["x", "x"], ["SUCCESS"])


def test_the_firmware_tells_baked_state_from_the_instances_own_with_no_network(host, aws):
    host.succeed("steps: []")
    host.set_firmware_id("i-0fffffffffffffff2")
    assert host.agent("status").code == 4


def test_two_runs_at_once_do_the_work_once(host, fleet):
    config = host.config("steps: [{run: echo x >> $WORK/ran}]")
    runs = [host.spawn("run", config) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert (heard(fleet), host.lines("ran")) == (SUCCESS, ["x"])


@pytest.mark.parametrize("output", ["closed", "broken", "never read"])
def test_no_state_of_stdout_holds_up_a_signal(host, fleet, output):
    config = host.config({"steps": [{"run": "seq -f %0200g 1000"}] * 3})
    if output == "closed":
        runner = host.spawn("run", config, program=["sh", "-c", 'exec bootstrap-agent "$@" <&- >&- 2>&-', "sh"])
    else:
        runner = host.spawn("run", config, stderr=subprocess.STDOUT)
        if output == "broken":
            runner.stdout.close()
    assert (runner.wait(), heard(fleet)) == (0, SUCCESS)


def test_a_clock_that_is_hours_off_still_signs(host, fleet):
    fleet.clock_offset = 3 * 3600
    fleet.s3.put("b", "k", b"x")
    host.succeed("steps: [{fetch: s3://b/k, to: WORK/k}]")
    assert heard(fleet) == SUCCESS


def test_require_run_spares_the_builder(host, fleet):
    assert host.agent("install", "--require-run", "0.5").code == 0
    host.cut_power()

    assert host.agent("resume").code == 0

    assert host.agent("status").code == 4


def test_require_run_fails_an_instance_whose_userdata_never_came(host, fleet):
    assert host.agent("install", "--require-run", "0.5").code == 0
    host.cut_power()
    host.agent("resume")  # The builder has rebooted once before its snapshot.
    host.cut_power()
    fleet.instance.id = "i-0fffffffffffffff1"

    assert host.agent("resume").code == 1

    assert heard(fleet) == FAILURE
    assert host.status()["reason"]["code"] == "never_started"


def test_clean_is_refused_during_a_run(offline):
    runner = offline.start(GATE)
    offline.wait_for_file("held")

    assert "a run is in progress" in offline.agent("clean").stderr

    (offline.work / "go").touch()
    assert runner.wait() == 0


def test_clean_leaves_nothing_of_a_run(offline):
    offline.succeed("steps: [{run: echo x}]")

    assert offline.agent("clean").code == 0

    assert [path for path in (offline.root / "var").rglob("*") if path.is_file()] == []
    assert offline.agent("status").code == 4


def test_a_failure_is_summed_up_on_the_screen_and_the_serial_console(offline):
    (offline.root / "dev").mkdir(parents=True)
    (offline.root / "sys/class/tty/console").mkdir(parents=True)
    (offline.root / "sys/class/tty/console/active").write_text("ttyS0 tty0\n")  # So /dev/console is the screen.
    for name in ("console", "ttyS0"):
        (offline.root / "dev" / name).touch()

    offline.fail("steps: [{name: migrate, run: echo no such table; exit 3}]")

    text = (offline.root / "dev/console").read_text()
    assert (offline.root / "dev/ttyS0").read_text() == text
    assert 'step "migrate": exit 3' in text
    assert "no such table" in text


def test_an_unreached_step_is_shown_as_skipped_but_not_stored_so(offline):
    offline.fail("steps: [{run: exit 3}, {name: later, directory: /}]")
    assert offline.steps()["later"]["state"] == "skipped"
    # If it were stored so, a shutdown between two steps would turn into a success at the next boot.
    assert '"skipped"' not in (offline.state / "runs/launch/steps.jsonl").read_text()
