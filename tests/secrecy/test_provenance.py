"""Which captured values count as secrets, and what `validate` and `rehearse` say of that beforehand."""

import base64
import json
from pathlib import Path
from typing import NamedTuple

import pytest
from harness import Host
from harness.one_run import mode

from agent.tools.simulator import SimulatedAws
from agent.tools.simulator.server import Reply

PASSWORD = "Zq81-correct-horse"
ECR_PASSWORD = "eyJwYXlsb2FkIjoi-ecr"
ECR_TOKEN = base64.b64encode(f"AWS:{ECR_PASSWORD}".encode()).decode()
ECR = {"aws": "ecr.GetAuthorizationToken"}

# Each case has the step that captures, and the mode of a new file that holds the capture.
CASES = {
    "path_like_the_username": ({"run": "echo /usr/lib/postgresql/15/bin"}, "0644"),
    "only_masked": ({"run": "echo $API_TOKEN", "env": {"API_TOKEN": "written-out"}}, "0644"),
    "beside_a_secret": ({"run": "echo 42 rows", "env": {"A": "{{ secret('db', 'password') }}"}}, "0644"),
    "read_back": ({"run": "cat $WORK/db.json"}, "0600"),
    "encoded": ({"run": "base64 $WORK/db.json"}, "0600"),
    "sensitive": ({"run": "echo minted", "sensitive": True}, "0600"),
    # This comes first, as each field of a capture that holds a secret is one from then on.
    "ecr_endpoint": ({**ECR, "query": "authorizationData[0].proxyEndpoint"}, "0644"),
    "ecr_reply": (ECR, "0600"),
    "ecr_token": ({**ECR, "query": "authorizationData[0].authorizationToken"}, "0600"),
}


class Boot(NamedTuple):
    work: Path
    steps: dict
    output: str


@pytest.fixture(scope="module")
def boot(tmp_path_factory):
    with SimulatedAws() as aws, Host(tmp_path_factory.mktemp("provenance"), aws.environment()) as host:
        aws.secrets.put("db", json.dumps({"username": "postgres", "password": PASSWORD}))
        reply = {"authorizationData": [{"authorizationToken": ECR_TOKEN, "proxyEndpoint": "https://registry.example"}]}
        aws.fallback = lambda *_: Reply(200, json.dumps(reply).encode())
        steps = [{"file": "WORK/db.json", "content": "{{ secret('db') }}"}]
        for name, (step, _) in CASES.items():
            steps.append({**step, "capture": name})
            steps.append({"edit": f"WORK/{name}", "merge": {"auth": f"{{{{ vars.{name} }}}}"}})
        steps.append(
            {"run": 'echo "login $A" $(echo $A | base64 -d | cut -d: -f2)', "env": {"A": "{{ vars.ecr_token }}"}}
        )
        steps.append({"name": "plain argv", "run": ["echo", "{{ vars.path_like_the_username }}"]})
        steps.append({"name": "secret argv", "run": ["echo", "{{ vars.read_back }}"], "ignore_errors": True})
        result = host.run({"steps": steps})
        assert result.code == 0, result.output
        return Boot(host.work, host.steps(), result.output)


@pytest.mark.parametrize("case", CASES)
def test_a_capture_closes_a_file_only_if_it_holds_a_secret(boot, case):
    _step, expected_mode = CASES[case]
    assert mode(boot.work / case) == expected_mode


def test_only_a_secret_is_refused_as_an_argument(boot):
    assert boot.steps["plain argv"]["state"] == "succeeded"
    assert "process list" in boot.steps["secret argv"]["reason"]["message"]


def test_an_ecr_token_is_masked_and_so_is_the_password_in_it(boot):
    assert "login *** ***" in boot.output


CHANGED_DEFAULTS = """
    vars: {inner: "{{ secret('db') }}", outer: "x{{ vars.inner }}", plain: "{{ instance.id }}"}
    env: {DB: "{{ vars.inner }}"}
    health: {check: {run: "true"}}
    steps:
      - {edit: /etc/through-a-var, line: "{{ vars.outer }}"}
      - {edit: /etc/sensitive, line: a, sensitive: true}
      - {edit: /etc/plain, line: "{{ vars.plain }}"}
      - {edit: /etc/with-mode, line: "{{ vars.outer }}", mode: "0600"}
      - {file: /etc/closed-before, content: "{{ vars.inner }}"}
      - {edit: /etc/closed-before, line: "{{ vars.outer }}"}
"""


def test_validate_warns_of_an_edit_that_may_be_refused(offline):
    result = offline.agent("validate", offline.config(CHANGED_DEFAULTS))

    warned = [line for line in result.stdout.splitlines() if "if every user can read" in line]
    assert result.code == 0, result.output
    assert len(warned) == 2, result.output
    assert "/etc/through-a-var" in warned[0]
    assert "/etc/sensitive" in warned[1]


def test_rehearse_shows_what_a_secret_does_to_a_file_and_to_the_health_check(offline):
    result = offline.agent("rehearse", offline.config(CHANGED_DEFAULTS), "--secret", f"db={PASSWORD}")

    assert result.output.count("it fails if everyone can read the file") == 2, result.output
    assert result.output.count("an existing one is closed to others") == 1
    assert "health.env can add: DB" in result.output


def test_a_secret_is_refused_in_fstab(offline):
    step = {"mount": "/mnt/share", "from": "files:/share", "type": "nfs", "options": ["pass={{ secret('db') }}"]}

    result = offline.agent("rehearse", offline.config({"steps": [step]}), "--secret", f"db={PASSWORD}")

    assert result.code == 1
    assert "every user could read in /etc/fstab" in result.output


def test_a_default_name_that_writes_out_no_secret_can_still_be_referred_to(offline):
    scripts = ["TOKEN=$(echo a)", "DB_PASSWORD=$HOME true --now", "true postgres://app:$HOME@db"]
    names = [f"run {script}" for script in scripts]
    steps = [{"run": script} for script in scripts]
    steps.append({"run": "true", "needs": names})

    assert names[0] in offline.succeed({"steps": steps})
