"""cfn-init runs `commands` as templates rely on AWS's helper to do. One run has them all."""

import re
from types import SimpleNamespace

import pytest
from harness.cfn import metadata_file
from init_support import init_steps

# Each name has its entry in the template, and what it must print.
COMMANDS = {
    "no -e": ({"command": "false; echo went on"}, "went on\n"),
    "argv": ({"command": ["echo", "$HOME", 3, "a  b"]}, "$HOME 3 a  b\n"),
    "not jinja": ({"command": ["echo", "{{ instance.id }}"], "env": {"X": "{{ nope }}"}}, "{{ instance.id }}\n"),
    "env replaces": ({"command": "env | grep -v '^PWD=\\|^_=\\|^SHLVL='", "env": {"ONLY": 1}}, "ONLY=1\n"),
    "empty env inherits": ({"command": "echo $INHERITED", "env": {}}, "yes\n"),
    "so does a blank one": ({"command": "echo $INHERITED", "env": "", "test": [], "cwd": ""}, "yes\n"),
    "own cwd": ({"command": "ls metadata.json"}, "metadata.json\n"),
    "tilde": ({"command": "basename $PWD", "cwd": "~"}, "work\n"),
    "test has env and cwd": (
        {"command": "echo ran", "test": 'test "$A $PWD" = "1 /usr"', "env": {"A": "1"}, "cwd": "/usr"},
        "ran\n",
    ),
    "test skips": ({"command": "echo ran", "test": ["false"]}, ""),
    "no wait": ({"command": "echo done", "waitAfterCompletion": "forever"}, "done\n"),
    "both streams": ({"command": "echo out; echo err >&2"}, "out\nerr\n"),
    "background child": ({"command": "sleep 600 & echo left"}, "left\n"),
    "not utf-8": ({"command": "printf 'a\\377\\n'"}, "a\ufffd\n"),
    "defaults": (
        {"defaults": """echo '{"command": "echo $A $B", "env": {"A": 1, "B": 2}}'""", "env": {"B": "own"}},
        "1 own\n",
    ),
}
for value in (True, 1, "true", " YES ", "y", "1"):
    COMMANDS[f"ignoreErrors {value!r}"] = ({"command": "echo tried; exit 3", "ignoreErrors": value}, "tried\n")


@pytest.fixture(scope="module")
def run(shared_offline):
    host = shared_offline
    entries = {name: entry for name, (entry, _) in COMMANDS.items()}
    path = metadata_file(host, {"config": {"commands": entries}})

    result = host.agent("cfn-init", "-", input=path.read_text(), env={"INHERITED": "yes", "HOME": str(host.work)})

    logs = host.agent("logs").stdout
    printed = dict(re.findall(r"(?s)==> config/commands/(.*?) <==\n(.*?)(?===>|\Z)", logs))
    return SimpleNamespace(host=host, result=result, printed=printed)


def test_a_good_run_is_silent(run):
    assert run.result == (0, "", "")


@pytest.mark.parametrize("name", COMMANDS)
def test_what_a_command_prints(run, name):
    _, output = COMMANDS[name]
    assert run.printed.get(name, "") == output


def test_logs_shows_only_the_commands_that_printed(run):
    assert set(run.printed) == {name for name, (_, output) in COMMANDS.items() if output}


def test_a_command_whose_test_fails_is_skipped(run):
    assert init_steps(run.host)["config/commands/test skips"]["state"] == "skipped"


def test_output_goes_to_cfn_init_cmd_log_too(run):
    log = run.host.root / "var/log/cfn-init-cmd.log"
    assert b"output of config/commands/argv:\n$HOME 3 a  b\n" in log.read_bytes()


def test_cfn_init_log_has_a_stamped_line_for_a_step(run):
    log = run.host.root / "var/log/cfn-init.log"
    line = r"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} \[INFO\] step succeeded step=config/commands/argv"
    assert re.search(line, log.read_text())
