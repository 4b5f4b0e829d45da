"""A call of cfn-init as a whole: the metadata that it takes, how it fails, and how calls follow one another."""

import json

import pytest
from harness import released, until
from harness.cfn import INIT, metadata, metadata_file, note
from harness.host import COMMAND
from init_support import action_of, plan_of

from agent.errors import AgentError


@pytest.mark.parametrize(
    ("config", "attribute", "expected"),
    [
        ({"packages": {"yum": {"a": {}, "b": None, "c": [""]}}}, "wanted", {"a": (), "b": (), "c": ()}),
        ({"users": {"a": {"uid": " +7\n", "homeDir": []}}}, "uid", 7),
        ({"users": {"a": {"groups": {}}}}, "groups", ()),
        ({"groups": {"a": ""}, "files": [], "commands": ""}, "gid", None),
        ({"files": {"/a": {"content": "x", "mode": "1000644"}}}, "mode", 0o1000644),
        ({"services": {"systemd": {"a": {"packages": [], "files": ""}}}}, "packages", None),
    ],
)
def test_empty_and_loose_values_pass(config, attribute, expected):
    assert getattr(action_of(config), attribute) == expected


FAILURES = {
    "on is false": ({"commands": {"a": {"command": "exit 3", "ignoreErrors": "on"}}}, "exit 3"),
    "no cwd": ({"commands": {"a": {"command": "true", "cwd": "/no/such", "ignoreErrors": True}}}, "cwd /no/such"),
    "no program": ({"commands": {"a": {"command": ["no-such"], "ignoreErrors": True}}}, "no-such: command not found"),
    "no owner": ({"files": {"WORK/kept": {"content": "new", "owner": "no-such"}}}, 'there is no user "no-such"'),
    "no target": ({"files": {"WORK/kept": {"content": "no-such", "mode": "120644"}}}, "target no-such does not exist"),
    "open section": ({"files": {"WORK/kept": {"content": "a {{#b}} c", "context": {}}}}, "a section is not closed"),
    "no rpm": ({"packages": {"rpm": {"a": "/no/such.rpm"}}}, "there is no file /no/such.rpm"),
}


@pytest.mark.parametrize("case", FAILURES)
def test_a_step_that_fails_says_why_and_leaves_what_was_there(offline, context, case):
    config, message = FAILURES[case]
    (offline.work / "kept").write_text("old")

    with pytest.raises(AgentError, match=message):
        action_of(metadata(offline, config)[INIT]).change(context)

    assert [(entry.name, entry.read_text()) for entry in offline.work.iterdir()] == [("kept", "old")]


def test_the_first_failure_ends_it_and_nothing_is_signalled(host, fleet, web):
    (host.work / "kept").write_text("old")
    web.pages["http://b.s3.amazonaws.com/k"] = [(403, b"", {}), (200, b"a 403 is not retried", {})]
    config = {"files": {"WORK/kept": {"source": "http://b.s3.amazonaws.com/k"}}}
    path = metadata_file(host, {"configSets": {"default": ["bad", "later"]}, "bad": config, "later": note("later")})

    result = host.agent("cfn-init", path, env=web.env)

    assert result.code == 1
    assert result.stdout == ""
    assert "buckets: [b]" in result.stderr  # The role is not used unasked.
    assert f"{path}:" in result.stderr
    assert [(entry.name, entry.read_text()) for entry in host.work.iterdir()] == [("kept", "old")]
    assert fleet.calls == []


def test_bad_metadata_fails_before_any_work(offline):
    path = metadata_file(offline, {"configSets": {"a": "c"}, "c": note("c")})

    result = offline.agent("cfn-init", path, "-c", "a, a")

    assert result.code == 1
    assert 'no config set " a"' in result.stderr
    assert offline.lines("order") == []
    assert offline.published()["phases"]["cfn_init"]["state"] == "failed"


@pytest.mark.parametrize(
    ("init", "message"),
    [
        ({"configSets": {"default": "c", "x": {"ConfigSet": "x"}}, "c": note("c")}, "cycle: x -> x"),
        ({}, "or it is empty"),
        ({"config": {"files": {"/a": {"content": "x", "mode": "-644"}}}}, "not an octal mode"),
    ],
)
def test_bad_metadata_gives_no_plan(init, message):
    with pytest.raises(AgentError, match=message):
        plan_of(init)


def test_it_can_be_called_from_a_launch_and_from_itself_and_again(offline):
    call = f"{COMMAND} cfn-init {offline.directory}/metadata.json -c"
    init = {
        "configSets": {"outer": ["calls", "after"], "inner": "inner"},
        "calls": {"commands": {"call": {"command": f"{call} inner"}}},
        "inner": note("inner"),
        "after": note("after"),
    }
    path = metadata_file(offline, init)

    offline.succeed({"steps": [{"run": f"{call} outer"}]})
    nested = offline.published()["phases"]
    until(lambda: not offline.processes("cfn_init_2"))
    assert offline.agent("cfn-init", path, "-c", "inner").code == 0

    assert offline.lines("order") == ["inner", "after", "inner"]
    assert {name: run["state"] for name, run in nested.items()} == {"cfn_init": "succeeded", "cfn_init_2": "succeeded"}
    assert list(offline.published()["phases"]) == ["cfn_init"]


def test_a_reboot_ends_a_call_for_good(offline):
    released.restore(offline, released.FOLDER / "0.1.0/succeeded/state")
    commands = {"1": {"command": "touch WORK/begun; sleep 600"}, "2": {"command": "touch WORK/went-on"}}
    offline.spawn("cfn-init", metadata_file(offline, {"config": {"commands": commands}}))
    until((offline.work / "begun").exists)
    offline.cut_power()

    assert offline.agent("resume").code == 0

    result = offline.agent("status", "--wait", "--json")
    call = json.loads(result.stdout)["phases"]["cfn_init"]
    assert result.code == 0
    assert call["state"] == "failed"
    assert call["boots"] == 1
    assert call["reason"]["code"] == "interrupted"
    assert call["reason"]["step"] == "config/commands/1"


def test_a_call_counts_as_a_start_for_require_run(host, fleet):
    call_on_an_image_that_requires_a_run(host, fleet)

    assert host.agent("resume").code == 0
    assert fleet.stack.signals == []


def test_clean_removes_all_that_a_call_has_stored(host, fleet):
    call_on_an_image_that_requires_a_run(host, fleet)

    assert host.agent("clean").code == 0
    assert [path for path in (host.root / "var/lib").rglob("*") if path.is_file()] == []


def call_on_an_image_that_requires_a_run(host, fleet):
    host.agent("install", "--require-run", "0.5")
    host.cut_power()
    fleet.instance.id = "i-0fffffffffffffff1"
    assert host.agent("cfn-init", metadata_file(host, {"config": {}})).code == 0
