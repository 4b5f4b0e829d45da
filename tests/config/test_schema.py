"""The JSON Schema, the reference and the pre-commit hook all agree with `validate`."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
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
BAD_STEPS = [
    "run: a, retries: -1",
    "run: a, retries: many",
    "run: a, timeout: 5 minutes",
    "run: {a: b}",
    "run: a, to: /b",
    'run: a, always: "{{ true }}"',
    "run: a, capture: a-b",
    "run: a, cwd: here",
    "file: /a",
    "file: a, content: b",
    "file: /a, content: b, mode: 644",
    "file: /a, content: {b: c}",
    "fetch: 'ftp://a/b', to: /a",
    "fetch: 's3://a/b', to: /a, sha256: abc",
    "wait: soon",
    "wait: {url: a}",
    "reboot: false",
    "service: a, state: running",
    "mount: /a",
    "swap: /a, size: big",
    "user: a b",
]
BAD = [
    "{}",
    "[a]",
    "stpes: []",
    "steps: {run: a}",
    "version: 2",
    "deadline: soon",
    "deadline: -1",
    "on_failure: halt",
    "env: {1A: b}",
    "env: {A: [b]}",
    "vars: [a]",
    "evidence: /logs",
    "signals: true",
    "signals: {lifecycel: false}",
    "signals: {cloudformation: {stak: a}}",
    "signals: {codedeploy: maybe}",
    "health: {every: 5s}",
    "include: {a: b}",
    "steps: [echo hello]",
    "steps: [{name: a}]",
    "steps: [{rnu: a}]",
    "steps: [{run: a, file: /b, content: c}]",
]
BAD += ["on_terminate: [{" + step + "}]" for step in BAD_STEPS]
EXAMPLES = sorted((REPOSITORY / "examples").glob("*.yaml"))


@pytest.fixture(scope="module")
def schema(shared_offline):
    return json.loads(shared_offline.agent("schema").stdout)


@pytest.fixture(scope="module")
def validated_texts(shared_offline):
    """The text of each config here, and of each example, that `validate` accepts."""
    paths = list(EXAMPLES)
    for number, text in enumerate(GOOD + BAD):
        paths.append(shared_offline.config(text, f"{number}.yaml"))

    result = shared_offline.agent("validate", *paths)

    return {Path(path).read_text() for path in re.findall(r"(?m)^(.*): valid$", result.stdout)}


def schema_accepts(schema, text):
    return jsonschema.Draft7Validator(schema).is_valid(yaml.safe_load(text))


def test_the_schema_is_of_draft_7(schema):
    jsonschema.Draft7Validator.check_schema(schema)


@pytest.mark.parametrize("text", GOOD)
def test_the_schema_and_validate_accept_a_good_config(schema, validated_texts, text):
    assert text in validated_texts
    assert schema_accepts(schema, text)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_schema_and_validate_accept_an_example(schema, validated_texts, path):
    assert path.read_text() in validated_texts
    assert schema_accepts(schema, path.read_text())


@pytest.mark.parametrize("text", BAD)
def test_the_schema_and_validate_reject_a_bad_config(schema, validated_texts, text):
    assert text not in validated_texts
    assert not schema_accepts(schema, text)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_step_is_among_the_good_configs(kind):
    assert "{" + kind + ": " in "".join(GOOD)


def test_the_reference_is_up_to_date():
    script = REPOSITORY / "scripts/config_reference.py"
    page = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout

    assert (REPOSITORY / "docs/config-reference.md").read_text() == page, "run: make reference"


@pytest.fixture
def pre_commit_hook():
    [hook] = yaml.safe_load((REPOSITORY / ".pre-commit-hooks.yaml").read_text())
    return hook


@pytest.mark.parametrize(
    ("path", "is_config"),
    [
        ("web.bootstrap.yaml", True),
        ("image/bootstrap/web.yml", True),
        ("docker-compose.yaml", False),
        ("bootstrap/notes.txt", False),
    ],
)
def test_the_pre_commit_hook_takes_configs_and_no_other_files(pre_commit_hook, path, is_config):
    assert bool(re.search(pre_commit_hook["files"], path)) is is_config


def test_the_pre_commit_hook_fails_on_a_mistake(offline, pre_commit_hook):
    program, *arguments = shlex.split(pre_commit_hook["entry"])

    result = offline.agent(*arguments, offline.config("stpes: []"), program=[program])

    assert result.code == 1
    assert 'did you mean "steps"?' in result.stdout
