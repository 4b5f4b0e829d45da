"""Calls `fleet` inside the test's own process, as starting Python is most of what it costs."""

import pytest

from agent.cli.fleet import fleet


@pytest.fixture
def fleet_on_copy(aws, tmp_path, capfd):
    """Calls `fleet` on a folder that holds a copy of s3://logs/boot/, and returns what it printed."""

    def call(*arguments):
        folder = tmp_path / "copy"
        for key in aws.s3.keys("logs"):
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(aws.s3.get("logs", key))
        capfd.readouterr()
        assert fleet([str(folder / "boot"), *arguments]) == 0
        return capfd.readouterr()

    return call
