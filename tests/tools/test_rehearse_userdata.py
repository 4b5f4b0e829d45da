"""`rehearse` on userdata that has "the line", which is its call of `run --after-cloud-init`."""

import base64
import gzip
import json

import pytest
from harness.userdata import LINE, cloud_config, multipart, script

DEFAULT_CONFIG = "/etc/bootstrap-agent/config.yaml"
SUCCESS = (["SUCCESS"], ["CONTINUE (bootstrap-launch)"])
FAILURE = (["FAILURE"], ["ABANDON (bootstrap-launch)"])


@pytest.fixture
def rehearse(offline):
    """Each rehearsal is also checked for what it leaves behind."""
    temporary = offline.directory / "tmp"
    temporary.mkdir()
    offline.env["TMPDIR"] = str(temporary)

    def call(userdata, *flags):
        return offline.agent("rehearse", offline.config(userdata.encode(), "userdata"), *flags)

    yield call
    assert offline.processes() == []
    assert list(temporary.iterdir()) == []
    assert list(offline.work.iterdir()) == []
    assert not offline.root.exists()


@pytest.fixture
def rehearse_as_json(rehearse):
    def call(userdata, *flags):
        return json.loads(rehearse(userdata, "--json", *flags).stdout)

    return call


def heard(report):
    return report["heard"]["cloudformation"], report["heard"]["lifecycle"]


def step_names(report):
    return [step["name"] for step in report["status"]["steps"]]


def config_of(name):
    return json.dumps({"steps": [{"name": name, "run": "true"}]})


def test_nothing_of_the_userdata_is_run_and_the_output_says_so(rehearse, offline):
    touch = f"touch {offline.work}/ran"
    keys = cloud_config(
        bootcmd=[touch],
        write_files=[{"path": f"{offline.work}/written", "content": "a"}],
        mounts=[["/dev/none", "/data", "ext4", "defaults"]],
    )
    result = rehearse(multipart(keys, script(f"{LINE} --ready web.service", touch)))

    assert result.code == 0, result.output
    played, _, not_played = result.stdout.partition("Not played:")
    assert 'step "cloud-init" succeeded' in played
    assert 'would run step "cloud-init"' not in played
    assert "| ready: web.service" in played
    assert "warning" not in played
    for text in ("the commands of bootcmd, part-002", "mounts, write_files", "the host's units"):
        assert text in not_played


def test_userdata_is_never_executed(rehearse, offline):
    result = rehearse(script(LINE, f"touch {offline.work}/ran"), "--execute")
    assert result.code == 2
    assert "never runs userdata" in result.stderr


def test_encoded_userdata_comes_through_stdin(offline):
    encoded = base64.b64encode(gzip.compress(cloud_config(runcmd=[LINE]).encode()))
    result = offline.agent("rehearse", "-", "--json", input=encoded)
    assert heard(json.loads(result.stdout)) == SUCCESS


@pytest.mark.parametrize(
    ("part", "text"),
    [
        ("#cloud-config\na: [\n", "not valid YAML"),
        (("text/x-shellscript", "yum -y update"), "script part-002 failed"),
        ("#cloud-config\nruncmd: [echo café]", "could not read the cloud-config in part-002"),
        (script("echo café"), "could not take a part"),
        (cloud_config(runcmd=[{"echo a": "b"}]), "module runcmd failed"),
        (cloud_config(runcmd=["a"], cloud_config_modules=["ntp"]), "module runcmd is not listed"),
        (("text/jinja2", "## template: jinja\n#!/bin/sh\n{% if"), "could not be rendered"),
    ],
)
def test_a_part_that_would_not_run_fails_the_launch(rehearse_as_json, part, text):
    report = rehearse_as_json(multipart(script(LINE), part))
    assert heard(report) == FAILURE
    assert report["exit_code"] == 1
    assert text in report["status"]["reason"]["message"]


def test_a_replaced_list_is_a_warning(rehearse_as_json):
    report = rehearse_as_json(multipart(script(LINE), cloud_config(runcmd=["a"]), cloud_config(runcmd=["b"])))
    assert heard(report) == SUCCESS
    assert "drops the runcmd of part-002" in report["status"]["warnings"][0]


@pytest.mark.parametrize(
    ("userdata", "expected"),
    [
        (script(LINE), FAILURE),
        (cloud_config(bootcmd=[LINE]), FAILURE),
        (f"#cloud-boothook\n{script(LINE)}", FAILURE),
        (script(f"{LINE} --ignore scripts-user"), SUCCESS),
    ],
)
def test_a_script_can_be_made_to_fail(rehearse_as_json, userdata, expected):
    assert heard(rehearse_as_json(userdata, "--fault", "script-fails")) == expected


def test_a_wrong_flag_fails_the_launch(rehearse_as_json):
    report = rehearse_as_json(script(f"{LINE} --redy $UNIT"))
    assert heard(report) == FAILURE
    assert report["exit_code"] == 2


@pytest.mark.parametrize(
    ("userdata", "text"),
    [
        (cloud_config(runcmd=["a"]), "no one would be told"),
        (multipart(cloud_config(bootcmd=[LINE]), cloud_config(bootcmd=["a"])), "this line never runs"),
        (f"\ufeff{script(LINE)}", "byte-order mark"),
        (script(LINE, "bootstrap-agent run"), "would wait for each other"),
    ],
)
def test_userdata_that_starts_no_sound_launch_is_refused(rehearse, userdata, text):
    result = rehearse(userdata)
    assert result.code == 1
    assert text in result.stderr
    assert result.stdout == ""


def test_a_config_in_write_files_is_played_with_its_includes(rehearse):
    files = [
        {"path": DEFAULT_CONFIG, "content": "include: base.yaml\n"},
        {"path": "/etc", "content": "This one cannot be written."},
        {"path": "/etc/bootstrap-agent/base.yaml", "content": "steps: [{file: /a, content: '{{ vars.size }}'}]"},
    ]
    result = rehearse(cloud_config(write_files=files, runcmd=[f"{LINE} --var size=9"]))
    assert result.code == 0, result.output
    assert "| content: 9" in result.stdout


def test_a_config_that_is_a_part_is_played(rehearse_as_json):
    report = rehearse_as_json(multipart(script(LINE), f"#!/usr/bin/env -S {LINE}\n{config_of('inline')}"))
    assert step_names(report) == ["cloud-init", "inline"]


def test_a_config_in_s3_is_played(rehearse_as_json, offline):
    supplied = f"s3://acme/web.yaml={offline.config(config_of('remote'))}"
    report = rehearse_as_json(script(f"{LINE} s3://acme/web.yaml"), "--object", supplied)
    assert step_names(report) == ["cloud-init", "remote"]


def test_a_config_in_s3_that_no_flag_supplies_is_named(rehearse_as_json):
    report = rehearse_as_json(script(f"{LINE} s3://acme/web.yaml"))
    assert heard(report) == SUCCESS
    assert any("--object s3://acme/web.yaml=FILE" in what for what in report["not_played"])


def test_a_path_on_the_instance_is_not_read_from_this_machine(rehearse_as_json, offline):
    path = offline.config(config_of("local"))
    report = rehearse_as_json(script(f"{LINE} {path}"))
    assert step_names(report) == ["cloud-init"]
    assert any(path in what for what in report["not_played"])


def test_a_config_after_the_dashes_takes_the_place_of_the_lines(rehearse_as_json, offline):
    report = rehearse_as_json(script(f"{LINE} /etc/web.yaml"), "--", offline.config(config_of("copy")))
    assert step_names(report) == ["cloud-init", "copy"]


def test_what_only_a_boot_knows_is_stood_in_for_or_left_out(rehearse):
    result = rehearse(script(f'{LINE} --stack ${{AWS::StackName}} --resource Fleet --deadline "$LIMIT" $MORE'))
    assert result.code == 0, result.output
    assert "SUCCESS for Fleet in stack STAND-IN" in result.stdout
    assert result.stdout.count("it was left out") == 2


def test_strict_refuses_what_only_a_boot_knows(rehearse):
    result = rehearse(script(f"{LINE} --stack $STACK"), "--strict")
    assert result.code == 1
    assert "`--stack ...`" in result.stderr


def test_userdata_goes_through_a_warm_pool(rehearse_as_json):
    report = rehearse_as_json(script(f"{LINE} --ready web.service"), "--life", "warm-pool")
    assert report["exit_code"] == 0
    assert report["instance_state"] == "InService"
    assert report["heard"]["lifecycle"] == ["CONTINUE (bootstrap-launch)"] * 2


def test_an_executed_config_does_not_wait_for_a_unit(rehearse_as_json):
    report = rehearse_as_json(config_of("first"), "--execute", "--", "--ready", "web.service")
    assert heard(report) == SUCCESS
    assert report["status"]["steps"][-1]["detail"] == "a rehearsal has no units"
