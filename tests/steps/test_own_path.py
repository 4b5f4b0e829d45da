"""A script can start itself again, as it can under cloud-init."""

from harness.host import COMMAND
from harness.one_run import in_namespaces, needs_root

UNDER_FLOCK = """#!/bin/sh
[ -n "$LOCKED" ] || LOCKED=1 exec flock "$WORK/lock" "$0"
echo locked >>"$WORK/ran"
"""


def test_a_script_from_s3_can_run_itself(host, aws):
    aws.s3.put("boot", "setup.sh", UNDER_FLOCK.encode())

    assert host.agent("run", "s3://boot/setup.sh").code == 0
    assert host.lines("ran") == ["locked"]


@needs_root
def test_a_step_can_run_itself_where_run_is_noexec(offline):
    run = offline.root / "run"
    program = in_namespaces(f"mkdir -p {run}; mount -t tmpfs -o noexec,size=8m tmpfs {run}", COMMAND)

    offline.succeed({"steps": [{"run": UNDER_FLOCK}]}, program=program)

    assert offline.lines("ran") == ["locked"]
    assert list((offline.state / "scripts").iterdir()) == []
