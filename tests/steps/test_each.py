"""`each`: a step for every item, and no item twice."""

import signal

import pytest
from harness.host import until

NOTE = 'echo "$ITEM" >>$WORK/done'


def test_written_items_are_named_steps_an_empty_list_is_skipped_and_what_is_no_list_fails(offline):
    reason = offline.fail("""
        steps:
          - {name: conf, file: "WORK/{{ item.name }}", content: "{{ item.port }}", when: item.port > 1,
             each: [{name: a, port: 80}, {name: b, port: 1}]}
          - {name: say, run: echo "$ITEM" >>$WORK/done, env: {ITEM: "{{ item }}"}, each: [x, x, "$(no) y"], needs: conf}
          - {name: none, run: "false", each: "{{ [] }}"}
          - {name: text, run: "true", each: "{{ 'abc' }}"}
    """)

    assert [(step["name"], step["state"]) for step in offline.published()["steps"]][2:] == [
        ("say [x]", "succeeded"),
        ("say [x] (2)", "succeeded"),
        ("say [$(no) y]", "succeeded"),
        ("none", "skipped"),
        ("text", "failed"),
    ]
    assert (offline.lines("a"), offline.lines("b"), offline.lines("done")) == (["80"], [], ["x", "x", "$(no) y"])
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

    assert (offline.lines("said"), offline.lines("done")) == (["<a><b><c>"], ["a", "b"])
    assert reason["step"] == "try [b]" if isinstance(each, list) else reason["message"].startswith("item b:")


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

    assert (runner.wait(), offline.marker()) == (1, "1\n")


def test_an_item_from_a_secret_is_not_shown(host, aws):
    aws.secrets.put("users", '["correct-horse"]')
    step = {"run": 'echo "$ITEM"; false', "env": {"ITEM": "{{ item }}"}, "each": "{{ secret('users') | from_json }}"}

    result = host.run({"steps": [step]})

    assert result.code == 1 and "item 1:" in result.output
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

    assert (offline.lines("written"), offline.lines("computed")) == (["cd []"], ["cd []"])
