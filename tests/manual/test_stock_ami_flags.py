"""cloud-init/stock-ami.sh when its download fails. Its PATH has only stand-ins, so it cannot change this host."""

import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "cloud-init/stock-ami.sh"
STAND_INS = {"mktemp": "", "sleep": "", "rm": "", "timeout": "exit 1", "systemctl": 'echo "systemctl $*"'}


@pytest.mark.parametrize(
    ("flags", "powers_off"),
    [("", True), ("--evidence s3://logs/", True), ("--report-only --evidence s3://logs/", False)],
)
def test_a_failed_download_powers_off_unless_the_launch_only_reports(tmp_path, flags, powers_off):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    script = SCRIPT.read_text().replace("flags=''", f"flags='{flags}'")

    result = subprocess.run(["/bin/sh", "-c", script], env={"PATH": str(tmp_path)}, capture_output=True, text=True)

    assert "cannot download the wheelhouse" in result.stderr
    assert ("poweroff.target" in result.stdout) == powers_off
