"""The `run` kind, and the options of every step."""

import errno
import os
import pwd
import signal
import threading

import pytest
from harness import until

from agent.deadline import Deadline
from agent.host import process

HOSTILE_VALUE = "$(touch $WORK/pwned); {{ 1 + 1 }}"


@pytest.fixture(scope="module")
def after_commands(new_host):
    """A host on which each form of command has written down what it was given."""
    host = new_host()
    config = r"""
        env: {EVERYWHERE: shared}
        steps:
          - run: |
              list=(a b); echo "${#list[@]} {{.Id}} $VALUE $EVERYWHERE $PWD" > $WORK/script
            env: {VALUE: "{{ vars.value }}"}
            cwd: /usr
          - run: [sh, -c, 'printf "%s\n" "$1" > $WORK/argv', sh, "{{ vars.value }}"]
          - run: |
              #!/usr/bin/env python
              import os; open(os.environ["WORK"] + "/python", "w").write("own interpreter")
          - {run: "echo '{{ vars.value }}' > $WORK/raw", raw: true}
          - run: cat > $WORK/stdin; echo "$HOME $USER $PATH" > $WORK/login; env > $WORK/env
        """
    host.succeed(config, "--var", f"value={HOSTILE_VALUE}", env={"NOTIFY_SOCKET": "/nonexistent"})
    return host


def test_shell_text_is_never_expanded(after_commands):
    assert after_commands.lines("script") == ["2 {{.Id}} " + HOSTILE_VALUE + " shared /usr"]
    assert after_commands.lines("raw") == ["{{ vars.value }}"]


def test_a_value_never_becomes_a_command(after_commands):
    assert after_commands.lines("argv") == [HOSTILE_VALUE]
    assert not (after_commands.work / "pwned").exists()


def test_a_script_may_name_its_own_interpreter(after_commands):
    assert after_commands.lines("python") == ["own interpreter"]


def test_a_command_has_no_stdin(after_commands):
    assert after_commands.lines("stdin") == []


def test_a_command_has_the_variables_of_a_login(after_commands):
    account = pwd.getpwuid(os.geteuid())
    [login] = after_commands.lines("login")
    assert login.startswith(f"{account.pw_dir} {account.pw_name} ")
    assert "/usr/sbin" in login


def test_a_command_can_neither_notify_systemd_nor_set_off_needrestart(after_commands):
    variables = after_commands.lines("env")
    assert not any(line.startswith("NOTIFY_SOCKET") for line in variables)
    assert "NEEDRESTART_SUSPEND=1" in variables


# Each is a step, and what the message or the hint of its failure must say.
FAILURES = {
    "invalid output": ({"run": r"printf '\377'; exit 3"}, "exit 3"),
    "errexit": ({"run": "false; true"}, "exit 1"),
    "pipefail": ({"run": "yes | head -1"}, "141 is SIGPIPE"),
    "killed": ({"run": "kill -9 $$"}, "out-of-memory"),
    "no program": ({"run": ["no-such-program"]}, "no-such-program: command not found"),
    "crlf": ({"run": "WORK/dos.sh"}, "CRLF"),
    "no cwd": ({"run": "true", "cwd": "WORK/absent"}, "is not a directory"),
    "no user": ({"run": "true", "as": "no-such-user"}, 'there is no user "no-such-user"'),
    "undefined": ({"run": "true", "env": {"A": "{{ vars.absent }}"}}, "vars.absent is not defined"),
    "sandbox": ({"file": "WORK/x", "content": "{{ ''.__class__ }}"}, "unsafe"),
    "relative": ({"directory": "{{ 'a/b' }}"}, "must be an absolute path"),
    "cycle": ({"file": "WORK/x", "content": "{{ vars.a }}"}, "a -> b -> a"),
}


@pytest.fixture(scope="module")
def failed_steps(new_host):
    host = new_host()
    (host.work / "dos.sh").write_bytes(b"#!/bin/sh\r\necho hi\r\n")
    (host.work / "dos.sh").chmod(0o755)
    steps = [{"name": name, "ignore_errors": True, **step} for name, (step, _) in FAILURES.items()]
    return host.succeed({"vars": {"a": "{{ vars.b }}", "b": "{{ vars.a }}"}, "steps": steps})


@pytest.mark.parametrize("name", FAILURES)
def test_each_failure_is_explained(failed_steps, name):
    _, explanation = FAILURES[name]
    reason = failed_steps[name]["reason"]
    assert explanation in reason["message"] + reason["hint"]


def test_a_condition_that_is_text_fails_with_a_hint(offline):
    reason = offline.fail({"steps": [{"when": "vars.flag", "run": "true"}]}, "--var", "flag=false")
    assert "bool" in reason["hint"]


@pytest.fixture(scope="module")
def after_controls(new_host):
    host = new_host()
    host.succeed(
        """
        vars: {flag: "false", count: 2, never: "{{ ssm('/not/looked/up') }}"}
        steps:
          - {name: no, when: vars.flag | bool, file: "{{ vars.never }}", content: x, timeout: "{{ vars.never }}"}
          - {name: size, run: "echo noise >&2; echo '  3 '", capture: size}
          - {name: yes, when: vars.size | int > vars.count and host.cpus, file: WORK/size, content: "{{ vars.size }}"}
          - {name: flaky, run: 'echo x >> $WORK/tries; test $(wc -l < $WORK/tries) = 3', retries: 5, retry_delay: 0}
          - {name: made, run: exit 1, creates: WORK/size}
        """
    )
    return host


def published_step(host, name):
    [step] = [step for step in host.published()["steps"] if step["name"] == name]
    return step


def test_a_step_whose_condition_is_false_is_skipped_with_nothing_looked_up(after_controls):
    assert published_step(after_controls, "no")["state"] == "skipped"


def test_a_capture_is_the_trimmed_stdout_and_a_later_condition_can_use_it(after_controls):
    assert published_step(after_controls, "size")["state"] == "succeeded"
    assert published_step(after_controls, "yes")["state"] == "succeeded"
    assert after_controls.lines("size") == ["3"]


def test_retries_end_at_the_first_success(after_controls):
    step = published_step(after_controls, "flaky")
    assert step["state"] == "succeeded"
    assert step["attempts"] == 3


def test_a_step_is_skipped_if_what_it_creates_exists(after_controls):
    assert published_step(after_controls, "made")["state"] == "skipped"


def test_a_daemon_outlives_its_step_and_the_run_and_can_still_write(offline):
    daemon = "until test -e $WORK/go; do sleep 0.05; done; seq 100000; seq 100000 >&2; touch $WORK/alive"
    offline.succeed({"steps": [{"run": f"({daemon}) &"}]})
    assert offline.agent("clean").code == 0  # This shows that the daemon holds no lock of the agent's.
    (offline.work / "go").touch()
    offline.wait_for_file("alive")
    until(lambda: not offline.processes())


# Each child leaves the step's process group in its own way. Then the step hangs.
ESCAPES = """
hang() { echo "echo \\$\\$ >>$WORK/children; $1 exec sleep 600"; }
timeout 600 sh -c "$(hang)" &
(set -m; sh -c "$(hang)" &)
setsid env -i TEST_HOST="$TEST_HOST" sh -c "$(hang "trap '' TERM;")" &
setsid --fork sh -c "$(hang)" >/dev/null 2>&1
sleep 600
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["by the runner", "by the guard"])
def test_a_step_that_is_stopped_is_stopped_whole_and_an_earlier_daemon_is_not(host, fleet, number):
    runner = host.start({"steps": [{"run": "setsid sleep 601 & sleep 601 &"}, {"run": ESCAPES}]})
    until(lambda: len(host.lines("children")) == 4)

    runner.send_signal(number)

    until(lambda: fleet.stack.signals)
    until(lambda: not host.processes("600"))
    assert len(host.processes("601")) == 2


def test_a_command_that_has_ended_is_not_failed_for_want_of_a_process_or_a_thread(monkeypatch, tmp_path):
    def refuse(*_, **__):
        raise BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")

    leaves_a_daemon = ["sh", "-c", f"echo done; while [ ! -e {tmp_path}/go ]; do sleep 0.05; done &"]
    try:
        monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("it needs no thread"))
        assert process.read(leaves_a_daemon, Deadline(60)) == (0, "done\n", "")
        monkeypatch.setattr(process, "start_detached", refuse)
        assert process.read(leaves_a_daemon, Deadline(60)) == (0, "done\n", "")
    finally:
        (tmp_path / "go").touch()


def test_a_flood_of_output_keeps_its_head_and_its_tail(offline):
    result = offline.run("steps: [{name: flood, run: printf head; head -c 200M /dev/zero | tr '\\0' x; printf tail}]")
    kept = offline.agent("logs", "flood").stdout
    assert result.code == 0
    assert kept[:5] == "headx"
    assert kept[-5:] == "xtail"
    assert len(kept) < 2.1 * 2**20
    assert len(result.output) < 10_000
    assert "output was left out here" in kept


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_command_runs_as_another_user(offline):
    offline.succeed("steps: [{name: who, run: 'echo $(id -un) $USER $HOME > /dev/stdout', as: nobody}]")
    assert offline.agent("logs", "who").stdout == f"nobody nobody {pwd.getpwnam('nobody').pw_dir}\n"


def test_steps_with_needs_run_side_by_side_with_their_output_apart(offline):
    meet = "echo {0}; touch $WORK/{0}; until test -e $WORK/{1}; do sleep 0.02; done; echo {0}"
    steps = [
        {"name": "last", "needs": ["left", "right"], "run": "cat $WORK/left $WORK/right"},
        {"name": "left", "needs": [], "run": meet.format("left", "right")},
        {"name": "right", "needs": [], "run": meet.format("right", "left")},
    ]
    offline.succeed({"deadline": 60, "steps": steps})
    assert [offline.agent("logs", name).stdout for name in ("left", "right")] == ["left\nleft\n", "right\nright\n"]
    timing_rows = offline.agent("status", "--timings").stdout.splitlines()[2:5]
    assert [row.split()[0] for row in timing_rows] == ["last", "left", "right"]


def test_a_failure_stops_its_siblings(offline):
    reason = offline.fail(
        """
        steps:
          - {name: slow, run: touch $WORK/begun; sleep 600}
          - {name: bad, needs: [], run: 'until test -e $WORK/begun; do sleep 0.02; done; exit 3'}
          - {name: after, needs: [slow], run: 'true'}
        """
    )
    steps = offline.steps()
    assert reason["step"] == "bad"
    assert steps["slow"]["reason"]["code"] == "stopped"
    assert steps["after"]["state"] == "skipped"
    assert offline.processes("sleep") == []


def test_many_steps_take_their_names_from_their_subjects_not_their_positions(offline):
    first = [{"directory": "/"}, {"run": "#!/bin/sh\nset -u\necho hi"}, {"directory": "/"}]
    many = [{"directory": f"WORK/{n % 10}"} for n in range(200)]

    steps = offline.succeed({"steps": [*first, *many, {"reboot": True}]})

    names = list(steps)
    assert names[:3] == ["directory /", "run echo hi", "directory / (2)"]
    assert names[-1] == "reboot"
    names_of_many = names[3:-1]
    assert len(names_of_many) == 200
    assert sum(steps[name]["changed"] for name in names_of_many) == 10
