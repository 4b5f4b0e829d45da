"""The pure decisions about cloud-init. The lines of its log are as releases 22.4 and 25.1 write them."""

import pytest
from agent.promise.cloud_init import ABSENT, Report, Stage, boots_in, why_failed

from agent.promise.second_run import IMAGE, LINE, Call, Meeting, meeting

LINES = {
    "boot": "Cloud-init v. 25.1 running 'init-local' at Fri. Up 2 seconds.",
    "first": "[local] init will now be targeting instance id: i-1. new=True",
    "builder": "[local] init will now be targeting instance id: i-0. new=True",
    "final": "Ran 2 modules with 0 failures\nCloud-init v. 25.1 running 'modules:final' at Fri. Up 9 seconds.",
    "scripts": "Running module scripts_user (<module 'cc_scripts_user'>) with frequency once-per-instance",
    "end": "Ran 3 modules with 0 failures",
    "error": "Running module write_files (<module 'cc_write_files'>) failed",
    "upgrade": "***WARNING*** Rebooting after upgrade or install per /var/run/reboot-required",
    "apt": "Package upgrade failed",
    "exit": "failed stage modules-final",
    "power": "After pid 7 ends, will execute: shutdown -r now",
    "unmet": "check_condition command (false): exited 1. condition not met.",
    "boothook": "Boothooks script /var/lib/cloud/instances/i-1/boothooks/part-002 execution error",
    "yaml": "Failed loading yaml blob. Invalid\n  in line 3\nFailed at merging in cloud config part from part-001",
    "empty": "Failed at merging in cloud config part from part-001: empty cloud config",
    "jinja": "Ignoring jinja template for /var/lib/cloud/instance/part-001: 'x' is undefined",
    "bom": "Unhandled non-multipart (text/x-not-multipart) userdata: 'b'\\xef\\xbb\\xbf#!/bin/bash'...'",
    "data": "Unhandled non-multipart (text/x-not-multipart) userdata: 'b'role=web'...'",
    "write": "Writing to /var/lib/cloud/instances/i-1/scripts/runcmd - wb: [700] 15 bytes",
    "run": "Running command ['/var/lib/cloud/instance/scripts/runcmd'] with allowed return codes [0]",
    "signal": "  Filename: /usr/lib/python3.13/subprocess.py",
    "always": "Running module scripts-user (<module 'cc_scripts_user'>) with frequency always",
    "bootcmd": "Running module bootcmd (<module 'cc_bootcmd'>) with frequency always",
}
ENDED = Report([Stage("init", True), Stage("modules-final", True)], has_result=True)
LATER = "boot final end"

# The log, the boots that the run has seen, this boot's status, and a part of the reason.
CASES = {
    "a clean end": ("boot first write final scripts run end", 1, ENDED, ""),
    "no log": ("", 1, ENDED, ""),
    "the builder's errors": ("boot builder error final boot first final end", 1, ENDED, ""),
    "a log that a mount has covered": ("boot first final scripts", 1, ENDED._replace(has_said_goodbye=True), ""),
    "the same, with no final-message": ("boot first final scripts run", 1, ENDED, ""),
    "a result with no error, after TERM": ("boot first final scripts run signal", 1, ENDED, "stopped in module scr"),
    "no result": ("", 1, ENDED._replace(has_result=False), "stopped in its modules-final stage"),
    "a stage that died": ("", 1, ENDED._replace(stages=[Stage("init", False), ENDED.stages[1]]), "died in its init"),
    "a stage's own error": ("", 1, ENDED._replace(stages=[Stage("init", True, ["no datasource"])]), "no datasource"),
    "a boothook": ("boot first boothook final end", 1, ENDED, "boothook part-002 failed"),
    "a part that is not YAML": ("boot first yaml final end", 1, ENDED, "part-001 is not valid YAML"),
    "an empty part": ("boot first empty final end", 1, ENDED, ""),
    "a template": ("boot first jinja final end", 1, ENDED, "template part-001"),
    "a noexec mount": ("boot first write final scripts end", 1, ENDED, "script runcmd never ran"),
    "a byte-order mark": ("boot first bom final end", 1, ENDED, "the userdata did not run"),
    "plain data": ("boot first data final end", 1, ENDED, ""),
    "scripts that run at every boot": (f"boot first final always exit {LATER}", 2, ENDED, ""),
    "a bootcmd that reboots": (f"boot first bootcmd {LATER}", 2, ENDED, ""),
    "no cloud-init": ("", 1, Report(), ABSENT),
    "cut off": (f"boot first final scripts {LATER}", 2, ENDED, "stopped it in module scripts_user"),
    "cut off before the run began": (f"boot first {LATER}", 1, ENDED, "a reboot or a power cut"),
    "cut off as it ended": (f"boot first final end {LATER}", 2, ENDED, "as it ended"),
    "cut off, and no log": ("", 2, ENDED, "its log does not say"),
    "power_state": (f"boot first final power end {LATER}", 2, ENDED, ""),
    "power_state, called off": (f"boot first final power end unmet {LATER}", 2, ENDED, "as it ended"),
    "power_state after an error": (f"boot first error final power end {LATER}", 2, ENDED, "write_files failed"),
    "power_state, and turned off": ("boot first final power end", 2, Report(), ""),
    "an upgrade": (f"boot first final upgrade exit {LATER}", 2, ENDED, ""),
    "an upgrade, and turned off": ("boot first final upgrade", 2, Report(), ABSENT),
    "an upgrade that failed": (f"boot first final apt upgrade {LATER}", 1, ENDED, "Package upgrade failed"),
    "the line was added later": (f"boot first error final end {LATER}", 1, ENDED, ""),
}


@pytest.mark.parametrize("case", CASES)
def test_why_it_failed(case):
    words, watched, report, expected = CASES[case]
    lines = "\n".join(LINES[word] for word in words.split()).splitlines()
    log = "".join(f"2026-01-02 03:04:05,678 - main.py[DEBUG]: {line}\n" for line in lines)
    why = why_failed(report._replace(boots=boots_in(log, "i-1")), watched - 1)
    assert expected in why if expected else why == ""


def test_a_boot_that_was_seen_to_pass_needs_no_log_and_the_next_still_counts():
    assert [why_failed(report, 0, has_passed=True) for report in (ENDED, Report())] == ["", ""]
    assert "stopped" in why_failed(ENDED._replace(has_result=False), 0, has_passed=True)


def test_output_that_is_copied_into_the_log_is_no_other_boot():
    log = "".join(f"{LINES[word]}\nmain.py[DEBUG]: {LINES[word]}\n" for word in ("boot", "first", "final"))
    assert len(boots_in(log, "i-1")) == 1


@pytest.mark.parametrize(
    ("first", "second", "facts", "expected"),
    [
        (Call(IMAGE), Call(), {}, Meeting.RELIEVE),
        (Call(IMAGE), Call(LINE), {}, Meeting.RELIEVE),
        (Call(IMAGE), Call(), {"by_person": True}, Meeting.FOLLOW),
        (Call(IMAGE), Call(), {"is_awaiting": False}, Meeting.FOLLOW),
        (Call(LINE), Call(IMAGE), {}, Meeting.NOTHING),
        (Call(LINE, "a"), Call(LINE), {}, Meeting.NOTHING),
        (Call(LINE, "a"), Call(LINE, "a"), {}, Meeting.NOTHING),
        (Call(LINE), Call(LINE, "a"), {"adds_anything": True}, Meeting.RELIEVE),
        (Call(LINE, "a"), Call(LINE, "b"), {}, Meeting.FAIL),
        (Call(LINE), Call(), {}, Meeting.FAIL),
        (Call(LINE), Call(), {"by_person": True}, Meeting.FOLLOW),
        (Call(), Call(LINE), {"is_awaiting": False}, Meeting.NOTHING),
    ],
)
def test_a_second_run(first, second, facts, expected):
    assert (
        meeting(first, second, **{"is_awaiting": True, "by_person": False, "adds_anything": False, **facts}) is expected
    )
