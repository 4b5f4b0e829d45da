"""Where a script failed, what to run again, and names that stay apart."""

import shlex
import subprocess

import pytest
from harness import until
from harness.one_run import outcomes

from agent.terminal import Labels

SCRIPTS = {
    "f() {\n  false $UNSET\n}\nf": "exit 1 at line 2: false $UNSET",
    "true\nfalse | cat": "exit 1 at line 2: false | cat",
    "false || true\ntest -e /absent || exit 4": "exit 4 at line 2",
    "set +e\nfalse\nexit 5": "exit 5 at line 3",
    "trap 'echo bye' EXIT\nf() { false; }\nf": "exit 1 at line 2: false",
    "echo \"trap 'exit 0' err\" >$WORK/lib\n. $WORK/lib\nf() { false; }\nf": "exit 1",
    "false |\n  cat |\n  sort": "exit 1 at line 1: false | cat | sort",
    "echo fine\nif then": "exit 2",
    "set +e\ntrap 'echo bye' EXIT\nfalse\nexit 7": "exit 7",
    "set +e\nfalse\nexec sh -c 'exit 4'": "exit 4",
    '[ -z "$(trap -p EXIT)" ] && exit 6': "exit 6",
    "set -uC\nx=$(false)": "exit 1 at line 2: x=$(false)",
    "#!/bin/sh\ntrue\nfalse": "exit 1",
    "exit 3": "exit 3",
    'echo one\ngrep -q ready "$WORK/absent"\necho never': 'exit 2 at line 2: grep -q ready "$WORK/absent"',
    "kill -KILL $$": "killed by signal 9 (Killed)",
}
# What a script can see of its shell, and the status that it ends with.
# Its descriptors are not listed into a pipe, as the shell may or may not have closed its own ends of that yet.
PROBE = """
echo "${BASH_ENV-unset} $0 $#" | sed 's|/[^ ]*||'; bash -c 'echo ${BASH_ENV-unset}'
set +e; false word; echo "$? $_"; true | false; echo "${PIPESTATUS[*]}"; ls /proc/$$/fd >$WORK/fds; wc -l <$WORK/fds
f() { false; echo "$? in f"; }; f; echo "$(false; echo v)"
set -x; exit 7
"""


def test_the_line_and_the_command_are_named(offline):
    steps = [{"run": script} for script in SCRIPTS]
    steps.append({"run": "true\nfalse hunter2", "sensitive": True})

    messages = [outcome.partition("; ")[0] for outcome in outcomes(offline, steps)]
    assert messages == [*SCRIPTS.values(), "exit 1 at line 2"]


def test_the_script_does_just_what_it_would_do_alone(offline):
    script = offline.config(PROBE.encode(), "probe.sh")
    alone = subprocess.run(
        ["bash", "-e", "-o", "pipefail", script],
        env=offline.env,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )

    assert offline.fail({"steps": [{"name": "probe", "run": PROBE}]})["message"] == "exit 7 at line 5"
    assert alone.returncode == 7
    assert offline.agent("logs", "probe").stdout == alone.stdout


@pytest.mark.parametrize(
    "script",
    [
        "(cd / && sleep 600) &\nuntil grep -q sleep /proc/$!/comm; do sleep 0.05; done\nkill $!",
        "set -E\n(cd / && sleep 600)&\nuntil grep -q sleep /proc/$(jobs -p)/comm; do sleep 0.05; done\nkill %1",
        '[ -z "$(trap)" ]',
        "[[ $- != *E* ]]",
        "[[ $(set -o) =~ errtrace[[:space:]]+off ]]",
    ],
)
def test_a_script_that_would_notice_the_traps_gets_none(offline, script):
    offline.succeed({"steps": [{"run": script, "timeout": 30}]})
    until(lambda: not offline.processes("sleep"))


def test_a_mistyped_step_name_gets_a_suggestion(offline):
    offline.fail({"steps": [{"name": "last", "run": "false"}]})

    result = offline.agent("run", "--again", "--only", "lats")

    assert result.code == 2
    assert 'did you mean "last"' in result.output


def test_the_suggested_rerun_repeats_no_finished_step_and_keeps_its_capture(offline):
    config = """
        steps:
          - {name: first, run: 'echo first >> $WORK/ran; echo word', capture: word}
          - {name: "it's next", run: 'test -e $WORK/mended; echo $W >> $WORK/ran', env: {W: '{{ vars.word }}'}}
          - {name: last, run: 'echo last >> $WORK/ran'}
    """
    output = offline.run(config).stdout
    suggested = shlex.split(output.rstrip().split("`")[-2])
    assert suggested == ["bootstrap-agent", "run", "--again", "--from", "it's next"]
    assert "codedeploy" not in output
    (offline.work / "mended").touch()

    assert offline.agent(*suggested[1:]).code == 0
    assert offline.agent("run", "--again", "--only", "it's next").code == 0

    assert offline.lines("ran") == ["first", "word", "last", "word"]


def test_a_step_that_finished_after_the_failure_is_not_suggested_again(offline):
    steps = [{"name": "a", "run": "false"}, {"name": "b", "run": "true", "always": True}, {"name": "c", "run": "true"}]
    assert "`bootstrap-agent run --again --only a --only c`" in offline.run({"steps": steps}).stdout


def test_shortened_names_stay_distinct():
    names = [f"fetch s3://releases/{part}/a/long/way/down/{end}" for part in ("one", "two") for end in "ab"]
    names += ["x" * 60 + str(number) + "y" * 60 for number in range(30)]
    labels = Labels(24)
    short = [labels.of(name) for name in names]
    assert len(set(short)) == len(names)
    assert max(map(len, short)) == 24
    assert labels.of(names[2]) == short[2]
