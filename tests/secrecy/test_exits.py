"""Each claim of docs/security.md about masking, on generated secrets, at every place where text leaves."""

import base64
import json
import re
import sys
from typing import NamedTuple

import pytest
from harness import COMMAND, Host
from harness.cfn import metadata, metadata_file
from harness.leaks import EVIDENCE, Generator, exits, files_under, leaks, prepare
from harness.one_run import in_namespaces

from agent.tools.simulator import Hook, SimulatedAws

SECRETS_OF_A_KIND = 3
# Prints the variables that its arguments name, each in all the ways that masking is said to follow.
PRINTER = rf"""
for name in "$@"; do
  value=${{!name}}
  echo "$value"
  (set -x; : "$value")
  (LC_ALL=C; set -x; : "$value")
  printf '%q\n' "$value"
  declare -p value
  printf %s "${{value:0:5}}"; printf '%s\n' "${{value:5}}"
  echo "$value" | sed 's/^/  /'
  echo "$value" | grep --color=always -e "${{value:3:2}}"
  echo "$value" | base64
  printf 'app:%s' "$value" | base64
  printf 'ab%s' "$value" | base64 -w 64
done
{sys.executable} -IS - "$@" <<'END'
import json, os, shlex, sys, urllib.parse
for value in map(os.environ.get, sys.argv[1:]):
    print(json.dumps(value), json.dumps(value, ensure_ascii=False), repr(value), shlex.quote(value))
    print(urllib.parse.quote(value), urllib.parse.quote(value, safe=""), urllib.parse.quote_plus(value))
END
echo visible
"""
COPY_PUBLIC_FILES = "find $BOOTSTRAP_AGENT_ROOT -type f -perm -o=r ! -name reserve -exec cat {} + >$WORK/public || true"


class Boot(NamedTuple):
    generator: Generator
    texts: dict
    stored: dict
    looked_up: list
    argv: str

    def text_at(self, place):
        [text] = [text for name, text in self.texts.items() if name.endswith(place)]
        return text


def with_base64_decoded(text):
    """Add each run of base64 in the text, decoded from each offset, so that a leak in that form is seen too."""
    decoded = []
    for run in re.findall(r"[A-Za-z0-9+/]{12,}", text):
        for start in range(4):
            whole = run[start : start + (len(run) - start) // 4 * 4]
            decoded.append(base64.b64decode(whole).decode("latin-1"))
    return "\n".join([text, *decoded])


def looked_up_secrets(aws, generator):
    """Variables whose names say nothing, from each kind of source."""
    env = {}
    for number in range(SECRETS_OF_A_KIND):
        aws.secrets.put(f"whole{number}", generator.awkward())
        aws.secrets.put(f"keyed{number}", json.dumps({"one": generator.awkward()}))
        aws.secrets.put(f"packed{number}", base64.b64encode(generator.awkward().encode()).decode())
        aws.parameters.put(f"secure{number}", generator.awkward(), secure=True)
        env[f"WHOLE{number}"] = f"{{{{ secret('whole{number}') }}}}"
        env[f"KEYED{number}"] = f"{{{{ secret('keyed{number}', 'one') }}}}"
        env[f"PACKED{number}"] = f"{{{{ secret('packed{number}') | b64decode }}}}"
        env[f"SECURE{number}"] = f"{{{{ ssm('secure{number}') }}}}"
    aws.secrets.put("fields", json.dumps({"a": generator.plain(), "b": [generator.plain()]}))
    env["DOCUMENT"] = "{{ secret('fields') }}"
    env["UPPER"] = "{{ secret('whole0') | upper }}"
    env["RECALLED"] = "{% set kept = secret('whole1') %}{{ kept }} {{ kept | reverse }}"
    return env


def failing(**step):
    return {**step, "ignore_errors": True}


@pytest.fixture(scope="module", params=[1, 2])
def boot(request, tmp_path_factory):
    """One failed launch that is given every kind of secret, and shows each wherever it can."""
    generator = Generator(request.param)
    with SimulatedAws() as aws, Host(tmp_path_factory.mktemp("exits"), aws.environment()) as host:
        aws.add_stack()
        aws.add_group(hooks=[Hook("bootstrap-launch")])
        prepare(host, aws)
        (host.work / "printer").write_text(PRINTER)
        env = looked_up_secrets(aws, generator)
        looked_up = list(generator.cores)
        aws.s3.put("files", "key", f"{generator.awkward()}\n{generator.plain()}\n".encode())
        (host.work / "minted").write_text(generator.awkward())
        (host.work / "fetched").write_text(generator.plain())
        (host.work / "traced").write_text(generator.plain())
        env["MINTED"] = "{{ vars.minted }}"
        env["WRITTEN_PASSWORD"] = generator.awkward()
        env["DECLARED"] = "{{ vars.db_password }}"
        env["GIVEN"] = "{{ vars.api_token }}"
        sensitive = generator.awkward()
        env["SENSITIVE"] = sensitive
        everything = f"bash $WORK/printer {' '.join(env)} EXPORTED_TOKEN"
        signed = f"{aws.url}/logs/absent?X-Amz-Signature={generator.plain()}"
        steps = [
            {"run": "cat $WORK/minted; echo $A >&2", "env": {"A": sensitive}, "capture": "minted", "sensitive": True},
            {"fetch": "s3://files/key", "to": "WORK/key", "sensitive": True},
            {"run": "cat $WORK/key; tail -n 1 $WORK/key"},
            {"run": "cat /proc/$PPID/cmdline > $WORK/argv"},
            {"run": f"TOKEN={generator.plain()}\n{COPY_PUBLIC_FILES}"},
            {"run": f"{everything} 2>&1 | tee $WORK/app.log", "env": env},
            {"run": "echo $DOCUMENT | tr -d '[]\"{}' | tr , '\\n'", "env": {"DOCUMENT": env["DOCUMENT"]}},
            {"run": "echo $URL; echo ${URL#*app:}", "env": {"URL": f"postgres://app:{generator.plain()}@db/app"}},
            {"run": 'set -x; TOKEN=$(cat $WORK/traced); : join "$TOKEN"'},
            {"run": "true", "each": [{"user": "app", "password": generator.plain()}]},
            failing(fetch=signed, to="WORK/x"),
            failing(run=["false", "--api-key", generator.plain()]),
            failing(run='exec sh -c "sleep 600; :" "--with=$(cat $WORK/fetched)"', timeout="1s"),
            failing(directory="{{ secret('whole2') }}"),
            failing(file="WORK/x", content="{{ {}[secret('keyed0', 'one')] }}"),
            failing(run="false", each="{{ [secret('whole0')] }}"),
            {"run": f"tail -n 40 $WORK/app.log; printf '\\e]0;title\\a\\n'\nfalse --password {generator.plain()}"},
        ]
        evidence = {"to": EVIDENCE, "files": ["WORK/app.log"]}
        config = host.config({"evidence": evidence, "vars": {"db_password": generator.plain()}, "steps": steps})
        handle = aws.wait_handle().replace("://", f"://user:{generator.plain()}@")
        flags = ["--wait-handle", handle, "--var", f"api_token={generator.plain()}"]

        result = host.agent("run", config, *flags, env={"EXPORTED_TOKEN": generator.awkward()})

        assert result.code == 1, result.output
        texts = {**exits(host, aws), **files_under(host.root / "var/log"), "output": result.output}
        texts["public during the run"] = (host.work / "public").read_text(errors="replace")
        texts["logs"] = host.agent("logs").output
        texts["fleet"] = host.agent("fleet", EVIDENCE, env=aws.user_credentials).output
        stored = {**files_under(host.state), **files_under(host.runtime)}
        return Boot(generator, texts, stored, looked_up, (host.work / "argv").read_text())


def test_no_secret_is_in_any_text_that_leaves(boot):
    assert leaks(boot.generator, {place: with_base64_decoded(text) for place, text in boot.texts.items()}) == {}


@pytest.mark.parametrize("place", ["steps.log", "diagnostics.txt", "summary.txt", "failed.json", "console", "logs"])
def test_the_rest_of_the_output_is_there(boot, place):
    text = boot.text_at(place)
    assert "visible" in text
    assert "***" in text


@pytest.mark.parametrize("place", ["bootstrap-agent/status.json", "wait handle", "status", "console", "failed.json"])
def test_the_failed_line_is_shown_without_its_password(boot, place):
    text = boot.text_at(place)
    assert "false --password ***" in text


def test_a_timeout_names_its_programs(boot):
    status = boot.text_at("bootstrap-agent/status.json")
    assert re.search(r"still running: (sleep, )?sh", status)


def test_nothing_that_leaves_can_drive_a_terminal(boot):
    steps_log = boot.text_at("steps.log")
    assert r"\x1b]0;title\x07" in steps_log
    raw = [place for place, text in boot.texts.items() if "\x1b" in text]
    assert [place for place in raw if not place.startswith("bootstrap-agent/steps/")] == []


def test_a_secret_that_was_looked_up_is_not_stored_even_for_root(boot):
    assert "runs/launch/values.json" in boot.stored
    for name, text in boot.stored.items():
        assert [core for core in boot.looked_up if core in text] == [], name


def test_the_process_list_shows_no_var_and_no_password_of_a_url(boot):
    assert "--wait-handle" in boot.argv
    assert boot.generator.found_in(boot.argv) == []


def test_the_evidence_masks_a_secret_that_was_printed_before_it_was_looked_up(host, fleet):
    generator = Generator(3)
    prepare(host, fleet)
    secret = generator.plain()
    fleet.secrets.put("db", secret)
    (host.work / "baked").write_text(f"found {secret}")
    steps = [{"run": "cat $WORK/baked"}, {"run": "exit 1", "env": {"A": "{{ secret('db') }}"}}]

    host.run({"evidence": EVIDENCE, "steps": steps})

    texts = exits(host, fleet)
    assert leaks(generator, texts) == {}
    assert "found ***" in texts[f"s3:boot/{fleet.instance.id}/steps.log"]


def test_cfn_inits_logs_hold_no_secret(offline):
    generator = Generator(4)
    command = f'echo "$DB_PASSWORD"; printf "\\033[2J"; set -x; false --token {generator.plain()}'
    commands = {"join": {"command": command, "env": {"DB_PASSWORD": generator.awkward()}}}

    result = offline.agent("cfn-init", "-v", metadata_file(offline, {"config": {"commands": commands}}))

    logs = files_under(offline.root / "var/log")
    assert result.code == 1
    assert leaks(generator, {**logs, "output": result.output}) == {}
    assert "***\n\\x1b[2J+ false --token ***" in logs["cfn-init-cmd.log"]


def test_clean_removes_cfn_inits_logs(offline):
    commands = {"join": {"command": "echo refused; false"}}
    assert offline.agent("cfn-init", "-v", metadata_file(offline, {"config": {"commands": commands}})).code == 1
    assert "refused" in (offline.root / "var/log/cfn-init-cmd.log").read_text()
    (offline.root / "var/log/cfn-init-cmd.log.1").write_text("rotated")

    assert offline.agent("clean").code == 0

    assert files_under(offline.root / "var/log") == {}


def test_the_journals_fields_are_masked_and_are_text(offline):
    generator = Generator(5)
    library = offline.directory / "library/systemd"
    library.mkdir(parents=True)
    (library / "__init__.py").touch()
    (library / "journal.py").write_text(
        "import os\n"
        "def send(message, **fields):\n"
        "    with open(os.environ['WORK'] + '/journal', 'a') as journal:\n"
        "        print(message, *fields.values(), file=journal)\n"
    )
    secret = generator.plain()
    steps = [
        {"run": "true", "env": {"A": secret}, "sensitive": True},
        failing(name="make", directory=f"/dev/null/{secret}\x1b[2J"),
    ]
    has_journal = "mount -t tmpfs none /run; mkdir -p /run/systemd/journal; touch /run/systemd/journal/socket"
    env = {"PYTHONPATH": f"{offline.env['PYTHONPATH']}:{library.parent}"}

    offline.succeed({"steps": steps}, program=in_namespaces(has_journal, COMMAND), env=env)

    journal = (offline.work / "journal").read_text()
    assert "step_failure_ignored" in journal
    assert "/dev/null" in journal
    assert generator.found_in(journal) == []
    assert "\x1b" not in journal


def test_the_process_list_shows_no_secret_key_of_cfn_init(host, aws):
    commands = {"look": {"command": "cat /proc/$PPID/cmdline > WORK/argv"}}
    aws.add_stack(metadata={"Group": metadata(host, {"config": {"commands": commands}})})
    key = aws.user_credentials["AWS_SECRET_ACCESS_KEY"]
    access = ["--access-key", aws.user_credentials["AWS_ACCESS_KEY_ID"], "--secret-key", key]

    result = host.agent("cfn-init", "-s", aws.stack.name, "-r", "Group", "--region", aws.instance.region, *access)

    assert result.code == 0, result.output
    assert f"--secret-key\0{'*' * len(key)}\0" in (host.work / "argv").read_text()
