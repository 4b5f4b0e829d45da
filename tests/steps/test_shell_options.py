"""A script with no #! line runs under `bash -e -o pipefail`, also once it has started itself again."""

import pytest


@pytest.mark.parametrize("failing_command", ["false", "false | cat"])
def test_a_step_that_has_started_itself_again_stops_at_a_failure(offline, failing_command):
    lines = [
        '[ -n "$LOCKED" ] || LOCKED=1 exec flock "$WORK/lock" "$0"',
        'echo "line $LINENO" >>"$WORK/ran"',
        failing_command,
        'echo went on >>"$WORK/ran"',
    ]

    reason = offline.fail({"steps": [{"run": "\n".join(lines)}]})

    assert "exit 1" in reason["message"]
    assert offline.lines("ran") == ["line 2"]
