"""`each`: a step for every item, and no item twice."""

import json
import signal
import zlib

import pytest
from harness.host import until

NOTE = 'echo "$ITEM" >>$WORK/done'


def test_a_written_item_has_its_own_values_and_condition(offline):
    offline.succeed("""
        steps:
          - {file: "WORK/{{ item.name }}", content: "{{ item.port }}", when: item.port > 1,
             each: [{name: a, port: 80}, {name: b, port: 1}]}
    """)

    assert offline.lines("a") == ["80"]
    assert offline.lines("b") == []


def test_written_items_are_steps_that_are_named_for_them(offline):
    steps = offline.succeed("""
        steps:
          - {name: first, directory: "WORK/{{ item }}", each: [a, b]}
          - {name: say, run: echo "$ITEM" >>$WORK/done, env: {ITEM: "{{ item }}"}, each: [x, x, "$(no) y"],
             needs: first}
    """)

    assert list(steps)[2:] == ["say [x]", "say [x] (2)", "say [$(no) y]"]
    assert {step["state"] for step in steps.values()} == {"succeeded"}
    assert offline.lines("done") == ["x", "x", "$(no) y"]


def test_a_step_with_an_empty_list_is_skipped(offline):
    steps = offline.succeed({"steps": [{"name": "none", "run": "false", "each": "{{ [] }}"}]})

    assert steps["none"]["state"] == "skipped"


def test_a_step_fails_if_each_yields_no_list(offline):
    reason = offline.fail({"steps": [{"name": "text", "run": "true", "each": "{{ 'abc' }}"}]})

    assert offline.published()["steps"][0]["state"] == "failed"
    assert "must be a list" in reason["message"]


@pytest.mark.parametrize("each", [["a", "b", "c"], "{{ vars.list }}"])
def test_a_capture_is_a_list_and_the_first_failure_names_its_item(offline, each):
    item = {"env": {"ITEM": "{{ item }}"}, "each": each}
    steps = [
        {"run": 'echo "<$ITEM>"', "capture": "said", **item},
        {"file": "WORK/said", "content": "{{ vars.said | join }}"},
        {"name": "try", "run": f'{NOTE}; test "$ITEM" != b', **item},
    ]

    reason = offline.fail({"vars": {"list": ["a", "b", "c"]}, "steps": steps})

    assert offline.lines("said") == ["<a><b><c>"]
    assert offline.lines("done") == ["a", "b"]
    if isinstance(each, list):
        assert reason["step"] == "try [b]"
    else:
        assert reason["message"].startswith("item b:")


def test_a_resumed_run_repeats_no_finished_item(offline):
    lists = {"written": ["a", "b", "c"], "computed": "{{ vars.list }}"}
    script = 'echo "$ITEM" >>$WORK/$LIST; if [ "$ITEM" = b ] && mkdir $WORK/$LIST-once; then sleep 600; fi'
    steps = [
        {
            "name": name,
            "run": script,
            "env": {"ITEM": "{{ item }}", "LIST": name},
            "each": each,
            "retries": 1,
            "needs": [],
        }
        for name, each in lists.items()
    ]
    offline.start({"vars": {"list": ["a", "b", "c"]}, "steps": steps})
    for name in lists:
        offline.wait_for_file(f"{name}-once")
    offline.cut_power()

    offline.agent("resume")

    until(lambda: offline.published()["state"] != "running")
    assert offline.published()["state"] == "succeeded"
    assert {name: offline.lines(name) for name in lists} == {name: ["a", "b", "b", "c"] for name in lists}


def test_a_stop_between_items_is_no_success(offline):
    step = {"run": "touch $WORK/began; sleep 600", "each": "{{ [1, 2] }}"}
    runner = offline.start({"steps": [step]})
    offline.wait_for_file("began")

    runner.send_signal(signal.SIGTERM)

    assert runner.wait() == 1
    assert offline.marker() == "1\n"


def test_an_item_from_a_secret_is_not_shown(host, aws):
    aws.secrets.put("users", '["correct-horse"]')
    step = {"run": 'echo "$ITEM"; false', "env": {"ITEM": "{{ item }}"}, "each": "{{ secret('users') | from_json }}"}

    result = host.run({"steps": [step]})

    assert result.code == 1
    assert "item 1:" in result.output
    assert "correct-horse" not in result.output + host.read_log() + (host.state / "status.json").read_text()


def test_an_ignored_failure_stops_no_other_item_and_a_capture_holds_only_those_that_ran(offline):
    def steps(name, each):
        item = {"run": 'echo "$ITEM"; test "$ITEM" != b', "env": {"ITEM": "{{ item }}"}, "each": each, "capture": name}
        return [
            {**item, "each": ["stale"]},
            {**item, "when": "item != 'a'", "ignore_errors": True},
            {**item, "when": "item == 'none'", "capture": f"{name}_none"},
            {"file": f"WORK/{name}", "content": "{{ vars.NAME | join }} {{ vars.NAME_none }}".replace("NAME", name)},
        ]

    offline.succeed({"steps": steps("written", ["a", "b", "c", "d"]) + steps("computed", "{{ ['a', 'b', 'c', 'd'] }}")})

    assert offline.lines("written") == ["cd []"]
    assert offline.lines("computed") == ["cd []"]


def test_a_computed_list_is_the_same_after_a_reboot_though_what_it_was_made_from_is_not(offline):
    script = 'echo "$ITEM"; echo "$ITEM" >>$WORK/done; if [ "$ITEM" = b ] && mkdir $WORK/once; then sleep 600; fi'
    each = {"run": script, "env": {"ITEM": "{{ item }}"}, "each": "{{ vars.list }}", "capture": "list", "retries": 1}
    offline.start({"vars": {"list": ["a", "b", "c"]}, "steps": [each]})
    offline.wait_for_file("once")
    offline.cut_power()

    assert offline.agent("resume").code == 0

    assert offline.lines("done") == ["a", "b", "b", "c"]


def test_an_item_is_ignored_by_its_own_controls_and_not_by_those_of_the_item_before(offline):
    items = "{{ [{'optional': true, 'wanted': true}, {'optional': false}] }}"
    step = {"run": "true", "each": items, "when": "item.wanted", "ignore_errors": "{{ item.optional }}"}

    assert offline.fail({"steps": [step]})["code"] == "expression_failed"


def test_the_journal_grows_in_proportion_to_a_computed_list(offline):
    steps = [{"directory": "WORK/", "each": f"{{{{ range({count}) | list }}}}"} for count in (20, 200)]

    offline.succeed({"steps": steps})

    lines = (offline.state / "runs/launch/steps.jsonl").read_text().splitlines()
    short = sum(len(line) for line in lines if line.startswith("[0,"))
    long = sum(len(line) for line in lines if line.startswith("[1,"))
    assert 9 < long / short < 11


def test_items_whose_checksums_match_are_both_done(offline):
    twins = ["gnyijstj", "etislvlf"]
    assert len({zlib.crc32(json.dumps(twin).encode()) for twin in twins}) == 1

    offline.succeed({"steps": [{"run": NOTE, "env": {"ITEM": "{{ item }}"}, "each": f"{{{{ {twins} }}}}"}]})

    assert offline.lines("done") == twins


def test_the_journal_holds_nothing_to_test_guesses_of_a_secret_item_against(host, aws):
    aws.secrets.put("users", '["correct-horse"]')

    host.succeed({"steps": [{"run": "true", "each": "{{ secret('users') | from_json }}"}]})

    stored = "".join(path.read_text() for path in (host.state / "runs/launch").glob("*.json*"))
    assert f"""{zlib.crc32(b'"correct-horse"'):x}""" not in stored
    assert "correct-horse" not in stored
