"""The JSON Schema, the reference and the pre-commit hook all agree with `validate`."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import yaml

from agent.steps.kinds import KINDS

REPOSITORY = Path(__file__).parents[2]
GOOD = [
    "{version: 1, deadline: 1h30m, drain_deadline: PT5M, x-anything: [1], steps: []}",
    "{deadline: 90, vars: {a: [1, {b: null}]}, env: {A: 1, B: true}, on_failure: \"{{ tag('F') }}\"}",
    "signals: {cloudformation: false, lifecycle: {hook: [a, b]}, codedeploy: {marker: /m}}",
    "health: {check: {run: [a, 1]}, every: 0.5, failures: '3'}",
    "steps: [{run: 'true', name: a, when: true, retries: \"{{ 1 }}\", ignore_errors: 'yes'}, {reboot: true, needs: a}]",
    "steps: [{file: \"{{ '/a' }}\", content: 1, mode: '0644', owner: ':app'}, {directory: /a}, {link: /a, to: b}]",
    "steps: [{fetch: 's3://a/b', to: /a, extract: true, strip: 1}, {edit: /a, merge: {a: {b: 1}}}, {wait: 'tcp://a:1'}]",
    "on_boot: [{package: [a, \"{{ 'b' }}\"]}, {user: a, groups: [\"{{ 'b' }}\"], uid: 5}, {group: a}, {service: a}]",
    "on_service: [{mount: /a, from: instance-store}, {swap: /a, size: 2G}]",
    "steps: [{aws: ec2.DescribeTags, with: {MaxResults: 5}, each: [a]}, {attach: address, id: eipalloc-1}]",
]
BAD = [
    *("{}", "[a]", "stpes: []", "steps: {run: a}", "version: 2", "deadline: soon", "deadline: -1", "on_failure: halt"),
    *("env: {1A: b}", "env: {A: [b]}", "vars: [a]", "evidence: /logs", "signals: true", "signals: {lifecycel: false}"),
    *("signals: {cloudformation: {stak: a}}", "signals: {codedeploy: maybe}", "health: {every: 5s}", "include: {a: b}"),
    *("steps: [echo hello]", "steps: [{name: a}]", "steps: [{rnu: a}]", "steps: [{run: a, file: /b, content: c}]"),
    *(
        f"on_terminate: [{{{step}}}]"
        for step in (
            *("run: a, retries: -1", "run: a, retries: many", "run: a, timeout: 5 minutes", "run: {a: b}"),
            *("run: a, to: /b", 'run: a, always: "{{ true }}"', "run: a, capture: a-b", "run: a, cwd: here"),
            *("file: /a", "file: a, content: b", "file: /a, content: b, mode: 644", "file: /a, content: {b: c}"),
            *("fetch: 'ftp://a/b', to: /a", "fetch: 's3://a/b', to: /a, sha256: abc", "wait: soon", "wait: {url: a}"),
            *("reboot: false", "service: a, state: running", "mount: /a", "swap: /a, size: big", "user: a b"),
        )
    ),
]


def test_the_schema_and_validate_agree(offline):
    schema = json.loads(offline.agent("schema").stdout)
    jsonschema.Draft7Validator.check_schema(schema)
    checker = jsonschema.Draft7Validator(schema)
    examples = sorted(map(str, (REPOSITORY / "examples").glob("*.yaml")))
    good = [offline.config(text, f"good-{number}.yaml") for number, text in enumerate(GOOD)] + examples
    bad = [offline.config(text, f"bad-{number}.yaml") for number, text in enumerate(BAD)]
    texts = {path: Path(path).read_text() for path in good + bad}

    valid = re.findall(r"(?m)^(.*): valid$", offline.agent("validate", *texts).stdout)

    assert [texts[path] for path in valid] == [texts[path] for path in good]
    assert [text for text in texts.values() if checker.is_valid(yaml.safe_load(text))] == [texts[p] for p in good]
    assert all(re.search(rf"{{{kind}: ", "".join(GOOD)) for kind in KINDS)


def test_the_reference_is_up_to_date():
    script = REPOSITORY / "scripts/config_reference.py"
    page = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout

    assert (REPOSITORY / "docs/config-reference.md").read_text() == page, "run: make reference"


def test_the_pre_commit_hook_validates_configs_and_no_other_yaml(offline):
    (hook,) = yaml.safe_load((REPOSITORY / ".pre-commit-hooks.yaml").read_text())
    paths = ["web.bootstrap.yaml", "image/bootstrap/web.yml", "docker-compose.yaml", "bootstrap/notes.txt"]
    program, *arguments = shlex.split(hook["entry"])

    assert [path for path in paths if re.search(hook["files"], path)] == paths[:2]
    result = offline.agent(*arguments, offline.config("stpes: []"), program=[program])
    assert (result.code, 'did you mean "steps"?' in result.stdout) == (1, True)
