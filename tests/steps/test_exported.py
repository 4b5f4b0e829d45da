"""What the userdata exported reaches the steps that mention it, in whichever process and boot they run."""

import signal

from harness import until
from harness.one_run import mode

EXPORTED = {"STAGE": "stage-of-this-fleet", "UNUSED": "never-mentioned"}
CONFIG = """
steps:
  - {run: 'if mkdir $WORK/once; then sleep 600; fi', retries: 1}
  - run: echo "${STAGE}" >$WORK/stage
"""


def files_that_hold(text, folder):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_a_variable_that_a_step_mentions_outlasts_a_reboot_for_root_only_and_until_the_verdict(offline):
    offline.start(CONFIG, env=EXPORTED)
    offline.wait_for_file("once")
    offline.cut_power()
    assert [mode(path) for path in files_that_hold(EXPORTED["STAGE"], offline.root)] == ["0600"]
    assert files_that_hold(EXPORTED["UNUSED"], offline.root) == []

    assert offline.agent("resume").code == 0

    assert offline.lines("stage") == [EXPORTED["STAGE"]]
    assert files_that_hold(EXPORTED["STAGE"], offline.root) == []


def test_a_verdict_from_the_guard_leaves_no_copy_either(offline):
    assert offline.run(CONFIG, "--detach", env=EXPORTED).code == 0
    offline.wait_for_file("once")
    assert files_that_hold(EXPORTED["STAGE"], offline.state)

    offline.signal(offline.processes("_run"), signal.SIGKILL)

    until(lambda: offline.marker() == "1\n")
    assert [files_that_hold(value, offline.root) for value in EXPORTED.values()] == [[], []]


def test_a_later_step_of_a_detached_run_has_it_after_a_reboot(offline):
    assert offline.run(CONFIG, "--detach", env=EXPORTED).code == 0
    offline.wait_for_file("once")
    offline.cut_power()

    assert offline.agent("resume").code == 0

    assert offline.lines("stage") == [EXPORTED["STAGE"]]
