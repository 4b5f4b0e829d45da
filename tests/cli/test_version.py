"""Two builds can be told apart, by `--version`, the status, the evidence and `fleet`."""

import json
import re
import time

import pytest

from agent import __version__
from agent.host.build import build_name
from agent.state.boot_line import BootLine, stamp_of
from agent.tools.fleet.causes import analyse

RECORD = "agent/a.py,sha256=AAAA,1\nagent/b.py,sha256=BBBB,2\n"


@pytest.fixture
def name_of(tmp_path):
    def name(record):
        (tmp_path / "RECORD").write_bytes(record.encode())
        return build_name(tmp_path)

    return name


def test_the_command_the_status_and_the_evidence_name_the_same_build(host, aws):
    aws.s3.create("logs")
    build = host.agent("--version").stdout.removeprefix("bootstrap-agent ").strip()

    host.fail("steps: [{run: exit 3}]", "--evidence", "s3://logs/")

    assert re.fullmatch(rf"{re.escape(__version__)}\+[0-9a-f]{{8}}", build)
    assert host.published()["agent_version"] == build
    [line] = aws.s3.keys("logs", "runs/")
    assert json.loads(aws.s3.get("logs", line))["agent_version"] == build
    assert f"agent: {build}" in aws.s3.get("logs", f"{aws.instance.id}/summary.txt").decode()


def test_a_changed_file_changes_the_name(name_of):
    assert name_of(RECORD) != name_of(RECORD.replace("BBBB", "BBBC"))


@pytest.mark.parametrize(
    "record",
    [
        RECORD.replace("\n", "\r\n"),
        "".join(reversed(RECORD.splitlines(keepends=True))),
        RECORD + "agent/__pycache__/a.cpython-39.pyc,,\n../../../bin/bootstrap-agent,sha256=CCCC,3\n",
    ],
    ids=["line ends", "order", "what the installer adds"],
)
def test_the_installer_does_not_change_the_name(name_of, record):
    assert name_of(record) == name_of(RECORD)


def test_an_install_from_a_git_url_names_its_commit(name_of, tmp_path):
    without_commit = name_of(RECORD)
    origin = {"url": "https://example.com/agent.git", "vcs_info": {"vcs": "git", "commit_id": "0123456789abcdef" * 2}}
    (tmp_path / "direct_url.json").write_text(json.dumps(origin))

    assert name_of(RECORD) == f"{without_commit}.g0123456789ab"


def test_with_no_record_there_is_only_the_version(tmp_path):
    assert build_name(tmp_path) == __version__


def test_fleet_says_that_failures_share_a_build():
    good = BootLine(stamp_of(time.time()), "i-1", "launch", "succeeded", agent_version="0.2.0+aaaaaaaa")
    bad = good._replace(state="failed", agent_version="0.2.0+bbbbbbbb")

    [cause] = analyse([good, good, bad, bad])["causes"]

    assert cause["shared"] == [{"trait": "agent", "value": bad.agent_version, "count": 2, "share_of_rest": 0}]
