"""`failure`, `exists`, and the tests `match` and `search`."""

import json

import pytest
from harness import until
from harness.cloud_init import start_cloud_init
from harness.userdata import LINE

ALERT = """
  - file: WORK/alert
    content: "{{ [failure.step, failure.code, failure.message] | tojson }}"
    always: true
    when: failure is defined
"""
CONDITIONS = {
    "'g5.xlarge' is match('[gp][0-9]')": True,
    "'m6g.large' is match('g')": False,
    "'m6g.large' is search('g[.]')": True,
    "'m6i.large' is search('g[.]')": False,
    "8080 is match('80')": True,
    "['g5', 't3'] | select('match', 'g') | list == ['g5']": True,
    "exists('WORK/made')": True,
    "exists('WORK/absent')": False,
}


def alert_of(host):
    return json.loads((host.work / "alert").read_text())


def test_an_always_step_sees_the_first_failure(offline):
    steps = "steps:\n  - {name: first, run: exit 3}\n  - {name: second, run: exit 4, always: true}"

    reason = offline.fail(steps + ALERT)

    assert alert_of(offline) == ["first", "step_failed", reason["message"]]


def test_there_is_no_failure_after_a_success_or_an_ignored_error(offline):
    with_default = """  - {file: WORK/code, content: "{{ failure.code | default('none') }}", always: true}"""

    offline.succeed("steps:\n  - {run: exit 3, ignore_errors: true}" + ALERT + with_default)

    assert not (offline.work / "alert").exists()
    assert offline.lines("code") == ["none"]


def test_a_deadline_that_passed_between_two_steps_is_a_failure(offline):
    offline.fail("deadline: 0.1\nsteps:\n  - {run: sleep 0.2, always: true}\n  - run: echo" + ALERT)

    assert alert_of(offline)[:2] == ["", "deadline_exceeded"]


def test_a_failure_of_the_userdata_is_seen(host, fleet):
    config = host.config("steps:" + ALERT)

    start_cloud_init(host, f"{LINE} {config}; exit 3")
    until(lambda: fleet.stack.signals)

    assert alert_of(host)[0] == "cloud-init"


@pytest.mark.parametrize(
    "steps",
    [
        """  - {link: "/proc/{{ secret('db') }}", to: /x}""",
        """  - {link: /proc/correct-horse-battery, to: /x}
  - {file: WORK/env, content: "{{ secret('db') }}", always: true}""",
    ],
    ids=["read before the failure", "read after it"],
)
def test_a_secret_in_the_message_is_masked(host, aws, steps):
    aws.secrets.put("db", "correct-horse-battery")

    host.fail(f"steps:\n{steps}{ALERT}")

    _step, _code, message = alert_of(host)
    assert "/proc/" in message
    assert "correct-horse" not in message


@pytest.fixture(scope="module")
def conditional_steps(shared_offline):
    lines = ["steps:", "  - {file: WORK/made, content: x}"]
    for number, condition in enumerate(CONDITIONS):
        lines.append(f'  - {{name: step {number}, directory: WORK/{number}, when: "{condition}"}}')
    return shared_offline.succeed("\n".join(lines))


@pytest.mark.parametrize(("number", "condition"), list(enumerate(CONDITIONS)))
def test_a_condition(conditional_steps, number, condition):
    state = conditional_steps[f"step {number}"]["state"]

    assert state == ("succeeded" if CONDITIONS[condition] else "skipped")


def test_exists_refuses_a_relative_path(offline):
    reason = offline.fail("""steps: [{run: 'true', when: "exists('reboot' ~ '-required')"}]""")

    assert "not an absolute path" in reason["message"]


MISTAKES = {
    "{run: x, when: instance.type is nonsense}": 'there is no test "nonsense"',
    """{run: x, when: "instance.type is mtch('g')"}""": 'did you mean "match"',
    """{run: x, when: "instance.type is match('[g')"}""": "is not a regular expression",
    "{run: x, when: instance.type is search}": "takes one regular expression",
    """{run: x, when: "[1] | select('nonsense') | list"}""": 'there is no test "nonsense"',
    """{run: x, when: "[1] | map('nonsense') | list"}""": 'there is no filter "nonsense"',
    "{run: x, when: exists('reboot-required')}": "not an absolute path",
    "{run: x, when: exists()}": "takes one path",
    "{run: x, when: failure is defined}": "it needs `always: true`",
    "{run: x, always: true, when: failure.cod is defined}": 'did you mean "code"',
    "{run: x, always: true, when: failure}": "would fail every good boot",
    "{run: x, always: true, when: failure.step == 'migrate'}": "would fail every good boot",
    "{file: /x, always: true, content: '{{ failure.code }}'}": "would fail every good boot",
    "{run: 'echo {{ failure.code }}', always: true, when: failure is defined}": "env",
}


@pytest.fixture(scope="module")
def complaints(shared_offline):
    config = shared_offline.config("steps:\n" + "".join(f"- {step}\n" for step in MISTAKES), "mistakes.yaml")
    result = shared_offline.agent("validate", config)
    assert result.code == 1
    return result.output.splitlines()


@pytest.mark.parametrize(("line", "step"), list(enumerate(MISTAKES, 2)))
def test_validate_names_a_mistake(complaints, line, step):
    [complaint] = [text for text in complaints if f"mistakes.yaml:{line}:" in text]

    assert MISTAKES[step] in complaint


def test_a_template_may_have_a_failure_of_its_own(offline):
    content = "{% for failure in [{'name': 'x'}] %}{{ failure.name }}{% endfor %}"

    offline.succeed({"steps": [{"file": "WORK/out", "content": content, "always": True}]})

    assert offline.lines("out") == ["x"]


def test_a_name_that_is_made_from_the_failure_gets_a_wildcard_in_the_policy(host, aws):
    request = {"Bucket": "alerts", "Key": "boot/{{ failure.code }}"}
    step = {"aws": "s3.PutObject", "with": request, "always": True, "when": "failure is defined"}

    result = host.agent("policy", host.config({"steps": [step]}), env=aws.user_credentials)

    assert result.code == 0, result.output
    assert "arn:aws:s3:::alerts/boot/*" in result.stdout
