"""One call of cfn-init on a stack's metadata: the order of its work, what it ignores, and what it leaves."""

from types import SimpleNamespace

import pytest
from harness.cfn import metadata, note
from init_support import init_steps, tar_of

from agent.cfn.logs import LARGEST_FILE
from agent.tools.simulator import Hook


@pytest.fixture(scope="module")
def run(shared_host, shared_aws):
    host = shared_host
    aws = shared_aws
    aws.add_stack()
    aws.add_group(hooks=[Hook("bootstrap-launch")])
    (host.work / "a.tar").write_bytes(tar_of({"f": 0o644}))
    init = {
        "configSets": {"one": "a", "two": [["b", {"ConfigSet": "one"}], "all"], "default": ["unused"]},
        "a": note("a"),
        "b": {**note("b"), "Files": {}, "packages": {"brew": {"x": []}}, "services": {"upstart": {}}},
        "unused": {"commands": {"lacks its command": {}}},
        "all": {
            "commands": {
                key: {"command": f"echo {key} >> WORK/order", "ignoreError": 1} for key in ("a", "2", "Z", "10")
            },
            "files": {"WORK/out/f": {"content": "from files"}},
            "sources": {"WORK/out": "WORK/a.tar"},
        },
    }
    aws.stack.metadata["Template"] = metadata(host, init)
    log = host.root / "var/log/cfn-init.log"
    log.parent.mkdir(parents=True)
    log.write_bytes(bytes(LARGEST_FILE))

    result = host.agent("cfn-init", "-cwrong", "--sta=web", "-v", "--configset", "two,one", "-r", "Template")

    assert result.code == 0, result.output
    return SimpleNamespace(host=host, aws=aws, log=log, result=result)


def test_sets_run_as_listed_and_commands_by_their_keys(run):
    assert run.host.lines("order") == ["b", "a", "10", "2", "Z", "a", "a"]


def test_files_are_written_after_sources(run):
    assert (run.host.work / "out/f").read_text() == "from files"


def test_a_config_that_is_reached_twice_is_numbered(run):
    assert "a (2)/commands/note" in init_steps(run.host)


@pytest.mark.parametrize(
    "warning", ['"Files" is ignored; did you mean "files"', '"brew"', '"upstart"', 'did you mean "ignoreErrors"']
)
def test_what_is_ignored_is_warned_of(run, warning):
    assert warning in run.result.stderr


def test_nothing_goes_to_stdout(run):
    assert run.result.stdout == ""


def test_its_one_call_to_aws_needs_no_role(run):
    calls = [(call.action, call.auth) for call in run.aws.calls if call.service != "imds"]
    assert calls == [("DescribeStackResource", "identity")]


def test_it_is_not_a_launch(run):
    assert run.host.marker() is None
    assert run.host.agent("status").code == 4


def test_a_full_log_is_rotated(run):
    assert run.log.stat().st_size < run.log.with_name("cfn-init.log.1").stat().st_size


def test_each_request_is_in_cfn_wire_log(run):
    assert '"GET / HTTP/1.1" 200' in run.log.with_name("cfn-wire.log").read_text()
