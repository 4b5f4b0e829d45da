"""`rehearse` tells what a step will do to the host beyond what its options spell out."""

import pytest

MOUNT = {"mount": "/data", "from": "/dev/sdf"}


@pytest.mark.parametrize(
    ("step", "other", "note"),
    [
        ({"service": "a"}, {"service": "b", "restart_on": []}, "it is restarted if its own settings have changed"),
        (MOUNT, {**MOUNT, "mount": "/scratch", "optional": True}, "the mount point takes no new files"),
        (
            {"file": "/proc/sys/net/ipv4/ip_forward", "content": "1"},
            {"file": "/proc/sys/vm/drop_caches", "content": "1"},
            "it is also kept in /etc/sysctl.d",
        ),
    ],
    ids=["service", "mount", "sysctl"],
)
def test_a_default_is_shown_only_for_the_step_that_it_applies_to(offline, step, other, note):
    result = offline.agent("rehearse", offline.config({"steps": [step, other]}))

    assert result.code == 0, result.output
    assert result.output.count(note) == 1, result.output
