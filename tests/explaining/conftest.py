"""`fleet` without a start of Python."""

import pytest

from agent.cli.fleet import fleet


@pytest.fixture
def look_at_copy(aws, tmp_path, capfd):
    """Calls `fleet` in this process, on a folder that holds a copy of s3://logs/boot/. Returns what it printed."""

    def look(*arguments):
        folder = tmp_path / "copy"
        for key in aws.s3.keys("logs"):
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(aws.s3.get("logs", key))
        capfd.readouterr()
        assert fleet([str(folder / "boot"), *arguments]) == 0
        return capfd.readouterr()

    return look
