"""`run --init` is one line in place of cfn-init and cfn-signal."""

import os
import signal
from pathlib import Path

from harness import until
from harness.cfn import metadata, note

from agent.tools.simulator import Fault


def verdicts_so_far(fleet):
    return fleet.stack.signals, [result for _, result in fleet.group.results]


def test_it_waits_for_the_stacks_tags_runs_the_metadata_and_signals(host, fleet):
    fleet.stack.metadata["Group"] = metadata(host, {"config": note("config")})
    fleet.stack.identity_auth = False  # So the role must be used.
    fleet.inject(Fault("throttle", "cloudformation", "DescribeStackResource", times=2))
    tags = {}
    for key in fleet.stack.tags:
        tags[key] = fleet.instance.tags.pop(key)

    runner = host.spawn("run", "--init")
    until(lambda: "no tag names the instance's stack" in host.read_log())
    fleet.instance.tags.update(tags)

    assert runner.wait() == 0, host.read_log()
    assert host.lines("order") == ["config"]
    assert host.marker() == "0\n"
    assert verdicts_so_far(fleet) == (["SUCCESS"], ["CONTINUE"])
    assert "config/commands/note" in (host.root / "var/log/cfn-init.log").read_text()


def test_a_failed_command_is_signalled_and_again_reads_the_mended_metadata(host, fleet):
    init = {"configSets": {"x": "a", "y": "b"}, "a": note("a"), "b": {"commands": {"bad": {"command": "exit 3"}}}}
    fleet.stack.metadata["Template"] = metadata(host, init)

    result = host.agent("run", "--init", "--init-resource", "Template", "--configsets", "x,y")

    assert result.code == 1
    assert verdicts_so_far(fleet) == (["FAILURE"], ["ABANDON"])
    reason = host.published()["reason"]
    path, line, _ = reason["where"].split(":")
    saved_lines = Path(path).read_text().splitlines()
    assert reason["step"] == "b/commands/bad"
    assert saved_lines[int(line) - 1].strip() == '"bad": {'

    fleet.stack.metadata["Template"] = metadata(host, {**init, "b": note("mended")})
    assert host.agent("run", "--again").code == 0
    assert host.lines("order") == ["a", "a", "mended"]
    assert verdicts_so_far(fleet) == (["FAILURE"], ["ABANDON"])


def test_a_resource_without_metadata_fails_and_says_what_to_pass(host, aws):
    aws.add_stack()
    aws.add_group(hooks=[])

    result = host.agent("run", "--init")

    assert result.code == 1
    assert "resource Group of stack web has no AWS::CloudFormation::Init" in result.stderr
    assert "--init-resource" in result.stderr
    assert aws.stack.signals == ["FAILURE"]
    assert aws.group.health == ["Unhealthy"]


def test_flags_that_do_not_go_together_fail_the_launch_like_any_other_fault(host, aws):
    aws.add_stack(metadata={"Group": metadata(host, {"config": note("config")})})
    aws.add_group(hooks=[])

    result = host.agent("run", "--init", "web.yaml")

    assert result.code == 2
    assert host.lines("order") == []
    assert "--init" in result.stderr
    assert aws.stack.signals == ["FAILURE"]
    assert aws.group.health == ["Unhealthy"]


def test_after_a_power_cut_it_goes_on_from_the_saved_metadata(host, fleet):
    fleet.s3.put("site", "page", b"page")
    fleet.s3.public.add("site")
    hang = fleet.inject(Fault("hang", "s3", times=1))
    download = {"files": {"WORK/page": {"source": f"{fleet.url}/site/page"}}, **note("b")}
    init = {"configSets": {"default": ["a", "b"]}, "a": note("a"), "b": download}
    fleet.stack.metadata["Group"] = metadata(host, init)
    host.spawn("run", "--init")
    until(lambda: hang.hits)
    host.cut_power()
    fleet.stack.metadata["Group"] = None

    assert host.agent("resume").code == 0

    assert host.lines("order") == ["a", "b"]
    assert host.lines("page") == ["page"]
    assert verdicts_so_far(fleet) == (["SUCCESS"], ["CONTINUE"])


def test_a_detached_runner_that_is_killed_still_signals(host, fleet):
    slow = {"commands": {"slow": {"command": "touch WORK/begun; sleep 600"}}}
    fleet.stack.metadata["Group"] = metadata(host, {"config": slow})
    assert host.agent("run", "--init", "--detach").code == 0
    host.wait_for_file("begun")

    os.kill(host.processes("_run")[0], signal.SIGKILL)

    until(lambda: verdicts_so_far(fleet) == (["FAILURE"], ["ABANDON"]))
