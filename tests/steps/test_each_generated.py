"""A computed list does what the same list written out does, for generated steps, and across a power cut."""

import json
import random

import pytest
from harness import Host

# An item says how many of its attempts fail, and whether its first one is still running when the power goes.
SCRIPT = """
echo "$ITEM" >>$WORK/$CASE.ran
if [ "$HANGS" = true ] && mkdir $WORK/$CASE.hung; then sleep 600; fi
test "$(grep -cx "$ITEM" $WORK/$CASE.ran)" -gt "$FAILURES"
echo "<$ITEM>"
"""
CONDITIONS = [None, None, "item.wanted", "item.wanted", "true", "false", "vars.absent | default(none) > 1"]
IGNORING = [True, "{{ item.optional }}", "{{ item.optional }}", False]


def generate_item(chance, name):
    item = {"name": name, "failures": chance.choice([0, 0, 0, 1, 9]), "hangs": False}
    for key in ("wanted", "optional"):
        if chance.random() < 0.85:  # Otherwise an expression that uses the key is an error.
            item[key] = chance.random() < 0.7
    return item


def generate_case(chance, name):
    """Cases are `always` steps, so that one which fails does not keep the rest from running."""
    items = [generate_item(chance, chance.choice("abcde")) for _ in range(chance.randint(1, 4))]
    step = {"name": name, "each": items, "always": True, "ignore_errors": chance.choice(IGNORING)}
    step.update(retries=chance.choice([0, 1, "{{ item.failures % 2 }}"]), retry_delay=0)
    when = chance.choice(CONDITIONS)
    if when:
        step["when"] = when
    if chance.random() < 0.25:
        return {**step, "file": f"WORK/{name}.{{{{ item.name }}}}", "content": "{{ item.optional }}"}
    if chance.random() < 0.2:
        step["creates"] = f"WORK/{name}.ran"
    env = {"CASE": name, "ITEM": "{{ item.name }}", "FAILURES": "{{ item.failures }}", "HANGS": "{{ item.hangs }}"}
    return {**step, "run": SCRIPT, "env": env, "capture": name}


def with_a_hanging_item(chance, case):
    """It runs beside the other cases, so that one power cut finds them all in the middle of their lists."""
    items = list(case["each"])
    hanging = {"name": "h", "failures": 0, "hangs": True, "wanted": True, "optional": chance.random() < 0.5}
    items.insert(chance.randint(0, len(items)), hanging)
    case = {**case, "each": items, "needs": [], "when": "item.wanted"}
    case.pop("creates", None)
    return case


def config_of(cases, form):
    captures = ", ".join(f"'{case['name']}': vars.{case['name']}" for case in cases if "capture" in case)
    report = {
        "name": "report",
        "always": True,
        "file": "WORK/captures",
        "content": f"{{{{ {{{captures}}} | tojson }}}}",
    }
    if form == "written":
        return {"steps": [*cases, report]}
    lists = {f"{case['name']}_list": case["each"] for case in cases}
    steps = [{**case, "each": f"{{{{ vars.{case['name']}_list }}}}"} for case in cases]
    return {"vars": lists, "steps": [*steps, report]}


def outcome_of(steps):
    """Sum up all the steps that a case became, as (state, reason code, whether any changed something)."""
    failures = sorted((step for step in steps if step["state"] == "failed"), key=lambda step: step["ignored"])
    changed = any(step["changed"] for step in steps)
    if failures:
        worst = failures[0]
        state = "ignored" if worst["ignored"] else "failed"
        return state, worst["reason"]["code"], changed
    if any(step["state"] == "succeeded" for step in steps):
        return "succeeded", None, changed
    return "skipped", None, changed


def play(directory, cases, form):
    variables = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": "http://127.0.0.1:9"}
    hanging = [case["name"] for case in cases if any(item["hangs"] for item in case["each"])]
    with Host(directory / form, variables) as host:
        if hanging:
            host.start(config_of(cases, form))
            for name in hanging:
                host.wait_for_file(f"{name}.hung")
            host.cut_power()
        code = host.run(config_of(cases, form)).code
        steps = host.status()["steps"]
    outcomes = {}
    for case in cases:
        outcomes[case["name"]] = outcome_of([step for step in steps if step["name"].split()[0] == case["name"]])
    files = {path.name: path.read_text() for path in host.work.iterdir() if path.is_file()}
    captures = json.loads(files.pop("captures"))
    return {"code": code, "outcomes": outcomes, "captures": captures, "files": files}


@pytest.mark.parametrize("seed", range(2))
def test_both_forms_give_the_same_result(tmp_path, seed):
    chance = random.Random(seed)
    cases = [generate_case(chance, f"case{number}") for number in range(40)]

    written = play(tmp_path, cases, "written")

    assert play(tmp_path, cases, "computed") == written
    assert {outcome[0] for outcome in written["outcomes"].values()} == {"succeeded", "skipped", "ignored", "failed"}


@pytest.mark.parametrize("seed", range(2))
def test_both_forms_give_the_same_result_across_a_power_cut(tmp_path, seed):
    chance = random.Random(seed)
    cases = [generate_case(chance, f"case{number}") for number in range(30)]
    cases = [with_a_hanging_item(chance, case) for case in cases if "run" in case][:15]

    written = play(tmp_path, cases, "written")

    assert play(tmp_path, cases, "computed") == written
    assert "interrupted" in {outcome[1] for outcome in written["outcomes"].values()}
