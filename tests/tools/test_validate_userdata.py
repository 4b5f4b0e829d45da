"""`validate` on userdata."""

import base64
import gzip
import json
import re
from pathlib import Path

import pytest
from harness.userdata import LINE, multipart, script

from agent.cli.main import COMMANDS

REPOSITORY = Path(__file__).parents[2]
WRONG_FLAG = script("set -e", f"{LINE} --redy ecs.service")
APPEND = "merge_how: list(append)+dict(no_replace,recurse_list)+str()\n"


@pytest.fixture
def validate(offline):
    """Returns the exit code, and each line of the output without the file's name."""

    def call(userdata, *flags):
        path = offline.directory / "userdata"
        path.write_bytes(userdata if isinstance(userdata, bytes) else userdata.encode())
        result = offline.agent("validate", path, *flags)
        return result.code, [line.removeprefix(str(path)) for line in result.output.splitlines()]

    return call


def commands(key, *items):
    text = f"#cloud-config\n{key}:\n"
    for item in items:
        text += f"  - {item}\n"
    return text


def assert_problems(lines, *expected):
    """Each expected problem is a position, and some words of its message."""
    problems = [line for line in lines if re.match(r"(\[.*\])?:\d+:\d+: ", line)]
    assert len(problems) == len(expected), lines
    for problem, (position, words) in zip(problems, expected):
        assert problem.startswith(f"{position}: "), lines
        assert words in problem, lines


@pytest.mark.parametrize(
    ("userdata", "position"),
    [
        pytest.param(WRONG_FLAG, ":3:1", id="script"),
        pytest.param(WRONG_FLAG.replace("\n", "\r\n"), ":3:1", id="CRLF"),
        pytest.param(commands("runcmd", f"{LINE} --redy a"), ":3:5", id="cloud-config"),
        pytest.param(commands("runcmd", "[bootstrap-agent, run, --redy, a]"), ":3:5", id="list item"),
        pytest.param(commands("bootcmd", f"|\n    set -e\n    {LINE} --redy a"), ":5:5", id="block item"),
        pytest.param(f"#!/usr/bin/env -S {LINE} --redy a\nsteps: [run: a]\n", ":1:1", id="config"),
        pytest.param(f"#cloud-boothook\n{WRONG_FLAG}", ":4:1", id="boothook"),
        pytest.param(f"## template: jinja\n{WRONG_FLAG}", ":4:1", id="jinja"),
        pytest.param(multipart(script("true"), WRONG_FLAG), ":15:1", id="multipart"),
        pytest.param(gzip.compress(multipart(WRONG_FLAG).encode(), mtime=0), ":9:1", id="gzip"),
        pytest.param(base64.encodebytes(WRONG_FLAG.encode()), ":3:1", id="base64"),
        pytest.param(base64.b64encode(gzip.compress(WRONG_FLAG.encode(), mtime=0)), ":3:1", id="base64 of gzip"),
        pytest.param(
            multipart(
                (
                    "text/x-shellscript\nContent-Transfer-Encoding: base64",
                    base64.b64encode(WRONG_FLAG.encode()).decode(),
                )
            ),
            "[part-001]:3:1",
            id="encoded part",
        ),
    ],
)
def test_a_mistake_has_its_position_in_each_form(validate, userdata, position):
    code, lines = validate(userdata)
    assert code == 1
    assert_problems(lines, (position, "--ready"))


@pytest.mark.parametrize(
    ("userdata", "position", "words"),
    [
        ("#cloud-config\nruncmd:\n  - a\n b: c\n", ":4:2", "not valid YAML"),
        ("# cloud-config\nruncmd: [a]\n", ":1:1", "neither #! nor #cloud-config"),
        ("\ufeff#cloud-config\nruncmd: [a]\n", ":1:1", "byte-order mark"),
        (f"\n{script(LINE)}", ":1:1", "blanks come before its #!"),
        (f"#!/bin/bash -e -x\n{LINE}\n", ":1:1", "as one word"),
        (f"#!/usr/bin/env {LINE}\nsteps: [run: a]\n", ":1:1", "as one word"),
        ("#!/bin/bash\\nyum -y update\\n", ":1:1", "in place of a line break"),
        (commands("runcmd", "echo note: done"), ":3:5", "runs none of runcmd"),
        (multipart(("text/x-shellscript", "yum -y update")), ":7:1", "no #! line"),
        (multipart(("text/x-sh", script("true"))), ":7:1", "its type is text/x-sh"),
        (multipart(commands("runcmd", "echo café")), ":9:13", "cannot read U+00E9"),
        (multipart(script("# © Acme", "true")), ":8:3", "cannot read U+00A9"),
        (multipart(script("true")).replace("\n--==B==", "\n--other"), ":4:1", "boundary"),
        (multipart(*[("text/x-shellscript", script(word), "filename=a") for word in "xy"]), ":8:1", "named a"),
        (commands("runcmd", "a") + "cloud_final_modules: [final-message]\n", ":4:23", "leaves out scripts-user"),
        ("## template: jinja\n#!/bin/bash\necho ${#list}\n", ":3:1", "cannot render"),
        (base64.b64encode(base64.b64encode(script("true").encode())), ":1:1", "still in base64"),
    ],
)
def test_what_will_not_run_is_an_error(validate, userdata, position, words):
    code, lines = validate(userdata)
    assert code == 1
    assert_problems(lines, (position, words))


def test_an_accent_is_fine_outside_mime_and_in_an_encoded_part(validate):
    text = script("set -e", LINE, "echo café")
    encoded = ("text/x-shellscript\nContent-Transfer-Encoding: base64", base64.b64encode(text.encode()).decode())
    for userdata in (text, multipart(encoded)):
        code, lines = validate(userdata)
        assert code == 0
        assert_problems(lines)


def test_a_list_that_a_later_part_replaces_is_a_warning(validate):
    code, lines = validate(multipart(commands("runcmd", "first"), commands("runcmd", "second")))
    assert code == 0
    assert_problems(lines, (":8:1", "warning: cloud-init drops the runcmd of part-001"))


def test_the_line_in_a_bootcmd_that_is_replaced_is_an_error(validate):
    code, lines = validate(multipart(commands("bootcmd", LINE), commands("bootcmd", "other")))
    assert code == 1
    assert_problems(lines, (":8:1", "drops the bootcmd"), (":9:5", "never runs"))
    assert "a script part of its own" in lines[1]


def test_the_line_in_a_bootcmd_that_replaces_another_is_a_warning(validate):
    code, lines = validate(multipart(commands("bootcmd", "other"), commands("bootcmd", LINE)))
    assert code == 0
    assert_problems(lines, (":8:1", "drops the bootcmd"), (":16:5", "erases that of part-001: give the line a script"))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("bootstrap-agent run --after-cloudinit", "--after-cloud-init"),
        (f"{LINE} --ready", "--ready"),
        (f"{LINE} --ready ftp://a", "--ready"),
        (f"{LINE} --ignore 'a b'", "name one unit or module"),
        (f"{LINE} --on-failure reboot", "--on-failure"),
        (f'{LINE} --deadline soon --stack "$STACK"', "--deadline"),
        (f"sudo -E /usr/local/bin/{LINE} --again", "cannot go with --again"),
        (f"bash -c '{LINE} --stak web'", "--stack"),
        (f"{LINE} \\\n  --resorce Group", "--resource"),
        ("bootstrap-agent staus", '"status"'),
        ("bootstrap-agent cfn-signal --stak web", "--stak"),
    ],
)
def test_a_wrong_flag_of_ours_is_an_error(validate, call, words):
    code, lines = validate(script("set -e", call))
    assert code == 1
    assert_problems(lines, (":3:1", words))


def test_the_flags_of_each_command_are_checked(validate):
    names = [name for name, (_, summary) in COMMANDS.items() if summary and name != "rehearse"]
    calls = [f"bootstrap-agent {name} --wrong" for name in names]
    expected = [(f":{line}:1", f"bootstrap-agent {name}: ") for line, name in enumerate(names, 3)]

    code, lines = validate(script("set -e", *calls))

    assert code == 1
    assert_problems(lines, *expected)


@pytest.mark.parametrize("second", ["bootstrap-agent status --wait", "bootstrap-agent run /etc/web.yaml"])
def test_a_call_that_would_wait_for_the_line_is_an_error(validate, second):
    code, lines = validate(script("set -e", LINE, second))
    assert code == 1
    assert_problems(lines, (":4:1", "wait"))


def test_a_config_that_the_userdata_writes_is_checked(validate):
    written = "write_files:\n  - path: /etc/bootstrap-agent/config.yaml\n    content: |\n      stesp: []\n"
    code, lines = validate(commands("runcmd", LINE) + written)
    assert code == 1
    assert_problems(lines, (":7:7", '"steps"'))


@pytest.mark.parametrize(
    ("userdata", "position", "words"),
    [
        (script(LINE, "yum -y install nginx", "echo done"), ":3:1", "begin it with `set -e`"),
        (commands("runcmd", LINE, "yum -y install nginx", "echo done"), ":4:5", "make `set -e` its first item"),
        (script("cat <<END", "set -e", "END", "echo done"), ":2:1", "only its last command counts"),
    ],
)
def test_commands_that_hide_their_errors_are_a_warning(validate, userdata, position, words):
    code, lines = validate(userdata)
    assert code == 0
    assert_problems(lines, (position, words))


SOUND = {
    "set -e": script(LINE, "set -euo pipefail", "a", "b"),
    "-e in the first line": "#!/bin/bash -xe\na\nb\n",
    "a trap": script("trap 'exit 1' ERR", "a", "b"),
    "each failure heeded": script("a || exit 1", "b && c"),
    "one command": script(LINE, "NAME=web", "install-all"),
    "--ready is the proof": script(f"{LINE} --ready ecs.service --ignore kdump.service --on-failure keep", "a", "b"),
    "Python": "#!/usr/bin/env python3\nprint('bootstrap-agent run --wrong')\nprint(2)\n",
    "a call that is only text": script("set -e", "echo bootstrap-agent rn", "# bootstrap-agent rn"),
    "a here document": script("set -e", "cat <<'END'", "bootstrap-agent rn", "END"),
    "shell variables": script("set -e", f'{LINE} $FLAGS --deadline "$D" --on-failure $(cat /a) --ready "$UNIT"'),
    "CloudFormation's Sub": script("set -e", f"{LINE} --stack ${{AWS::StackName}} --deadline ${{Minutes}}m"),
    "Terraform": script("set -e", "%{ if ready ~}", f"{LINE} --ready ${{unit}}", "%{ endif ~}"),
    "Jinja": "## template: jinja\n#cloud-config\nruncmd:\n{% for a in b %}\n  - {{ a }}\n{% endfor %}\n",
    "joined lists": multipart(commands("bootcmd", LINE), commands("bootcmd", "other") + APPEND),
    "no commands": "#cloud-config\npackages: [nginx]\n",
    "only the header": "#cloud-config\n",
    "a NodeConfig": multipart(script(LINE), ("application/node.eks.aws", "kind: NodeConfig")),
    "an archive": f"#cloud-config-archive\n- {json.dumps(script(LINE))}\n",
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_userdata_gets_no_word(validate, name):
    assert validate(SOUND[name]) == (0, [": valid"])


@pytest.mark.parametrize(
    "text",
    [
        "runcmd: ${jsonencode(commands)}",
        "runcmd:\n${commands}",
        "runcmd:\n%{ for one in commands ~}\n  - ${one}\n%{ endfor ~}",
        "${yamlencode({\n  runcmd = commands\n})}",
        "hostname: {{ name }}",
    ],
)
def test_a_cloud_config_that_is_still_a_template_is_a_warning(validate, text):
    code, lines = validate(f"#cloud-config\n{text}\n")
    assert code == 0
    assert_problems(lines, (":1:1", "once a template tool has filled in"))


def test_the_shipped_forms_of_userdata_get_no_word(offline):
    files = [path for path in (REPOSITORY / "cloud-init").iterdir() if path.suffix != ".md"]
    assert offline.agent("validate", *files).output.splitlines() == [f"{file}: valid" for file in files]


def test_nothing_of_the_userdata_is_run(validate, offline):
    mark = offline.directory / "ran"
    assert validate(multipart(script(f"touch {mark}"), commands("bootcmd", f"echo $(touch {mark})")))[0] == 0
    assert not mark.exists()
