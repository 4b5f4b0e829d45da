"""Evidence outlives its instance, so `fleet` reads all of what a release has uploaded."""

import json
import time
from datetime import datetime

import pytest
from harness import released

from agent.cli.fleet import fleet

RELEASE = released.FOLDER / "7f4059d"
SUCCEEDED = RELEASE / "awaiting-cloud-init"
FAILED = RELEASE / "cut-off"
INSTANCE = "i-0123456789abcdef0"
FAILURES_FOLDER = FAILED / "bucket/boot" / INSTANCE


def line_of(standing):
    [path] = (standing / "bucket/boot/runs").rglob("*.json")
    return json.loads(path.read_text())


@pytest.fixture
def fleet_json(monkeypatch, capfd):
    """Call `fleet --json` an hour after the recording. It looks back a year at most, and this data gets older."""
    recorded_at = datetime.strptime(line_of(FAILED)["ended_at"], "%Y-%m-%dT%H:%M:%S%z").timestamp()
    monkeypatch.setattr(time, "time", lambda: recorded_at + 3600)

    def fleet_json(standing, *arguments):
        assert fleet([str(standing / "bucket/boot"), *arguments, "--json"]) == 0
        return json.loads(capfd.readouterr().out)

    return fleet_json


@pytest.fixture
def show_failure(host, aws):
    """Put the failure's objects in a bucket, and return what `fleet` prints of its instance."""
    bucket = FAILED / "bucket"
    for path in bucket.rglob("*"):
        if path.is_file():
            aws.s3.put(released.BUCKET, path.relative_to(bucket).as_posix(), path.read_bytes())

    def show(*flags):
        result = host.agent("fleet", released.EVIDENCE, INSTANCE, *flags, env=aws.user_credentials)
        assert result.code == 0, result.output
        return result.stdout

    return show


@pytest.mark.parametrize("standing", [SUCCEEDED, FAILED], ids=lambda standing: standing.name)
def test_the_overview_is_what_the_release_printed(fleet_json, standing):
    printed = json.loads((standing / "fleet.json").read_text())
    assert released.cut_down_to(printed, fleet_json(standing)) == printed


def test_a_good_boot_shows_every_field_of_its_line(fleet_json):
    line = line_of(SUCCEEDED)
    del line["schema"]
    assert released.cut_down_to(line, fleet_json(SUCCEEDED, INSTANCE)) == line


def test_a_failure_shows_its_whole_status(show_failure):
    stored = json.loads((FAILURES_FOLDER / "status.json").read_text())
    assert json.loads(show_failure("--json")) == stored


def test_a_failure_shows_its_whole_summary_and_names_each_file(show_failure):
    shown = show_failure()

    assert (FAILURES_FOLDER / "summary.txt").read_text() in shown
    for path in FAILURES_FOLDER.iterdir():
        assert path.name in shown
