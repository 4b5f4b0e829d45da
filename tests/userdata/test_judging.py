"""The judge's decisions. The errors and warnings are as releases 22.4 and 25.1 of cloud-init write them."""

import pytest
from harness.userdata import cloud_config, multipart, script

from agent.host.cloud_init import Stage
from agent.userdata import judge
from agent.userdata.disks import Disks
from agent.userdata.findings import Finding
from agent.userdata.judge import Host
from agent.userdata.log import LogEntry, entries_between
from agent.userdata.parts import split_userdata
from agent.userdata.reboots import History, history_of
from agent.userdata.records import Age, Records, Semaphore

SCRIPT_FAILED = "('scripts-user', RuntimeError('Runparts: 1 failures (part-001) in 1 attempted commands'))"
FILE_FAILED = """('write_files', OSError('Unknown user or group: "app"'))"""
MOUNT_FAILED = "('mounts', ProcessExecutionError(\"Unexpected error\\nExit code: 32\\nStderr: no such device\"))"
NOT_MERGED = "Failed at merging in cloud config part from part-001: empty cloud config"
MODULES = dict.fromkeys(
    ["bootcmd", "write_files", "disk_setup", "mounts", "runcmd", "scripts_user", "final_message"], ""
)


def ended(userdata=None, *, errors=(), warnings=(), **fields):
    """The records of a boot in which cloud-init reached its end."""
    defaults = {
        "stages": [Stage("init", True), Stage("modules-final", True, errors, warnings)],
        "has_result": True,
        "has_final_message": True,
        "datasource": "DataSourceEc2Local",
        "parts": split_userdata((userdata or script("true")).encode()),
        "modules": MODULES,
    }
    return Records(**{**defaults, **fields})


def asking(config, **fields):
    return ended(cloud_config(**config), config=config, **fields)


def logged(text, is_from_this_boot=True):
    return [LogEntry("WARNING", text, is_from_this_boot)]


def scripts_begun(age):
    return [Semaphore("scripts_user", "700: 1.5", age)]


def assert_mentions(text, expected):
    """Where nothing is expected, there must be no text at all."""
    if expected:
        assert expected in text
    else:
        assert text == ""


def assert_findings(findings, failure="", warning=""):
    failures = " ".join(finding.message for finding in findings if finding.is_failure)
    warnings = " ".join(finding.message for finding in findings if not finding.is_failure)
    assert_mentions(failures, failure)
    assert_mentions(warnings, warning)


def first_boot(records, host=None):
    return judge.judge_launch(records, host or Host(), History(), is_first_boot=True)


FAILURES = {
    "script part-001 failed": ended(errors=[SCRIPT_FAILED]),
    'module write_files failed: Unknown user or group: "app"': ended(errors=[FILE_FAILED]),
    "cloud-init failed: no datasource": ended(errors=["no datasource"]),
    "not running in this boot": Records(),
    "status was removed while it ran": Records(began_at=1),
    "stopped in its modules-final stage": ended(has_result=False),
    "stopped in its init stage": ended(stages=[Stage("init", False), Stage("modules-final", True)]),
    "was stopped in its": ended(errors=["sys.exit(1) called"]),
    "before its end": ended(has_final_message=False),
    "fell back to DataSourceNone": ended(
        datasource="DataSourceNone", image_config={"datasource_list": ["Ec2", "None"]}
    ),
    "never got the userdata that": ended(parts=[], log=logged("Failed fetching userdata from url")),
    "allow_userdata: false": ended(image_config={"allow_userdata": False}),
    "boothook part-002 failed": ended(warnings=["Boothooks script /var/boothooks/part-002 execution error"]),
    "template part-001": ended(log=logged("Ignoring jinja template for /var/lib/cloud/part-001: 'x' is undefined")),
    "module package_update_upgrade_install failed": ended(log=logged("Package upgrade failed")),
    "script part-001 never ran": ended(modules={"final_message": ""}),
    "runcmd had no effect": asking({"runcmd": ["true"]}, modules={"scripts_user": ""}),
    "not valid YAML": ended("#cloud-config\nruncmd: [\n"),
    "could not read the cloud-config in part-001": ended(
        multipart("#cloud-config\n# café\nruncmd: [a]"), log=logged(NOT_MERGED)
    ),
    "fs_setup made no filesystem on /dev/xvdq": asking({"fs_setup": [{"device": "/dev/xvdq"}]}),
    "swap file /swap is not in use": asking({"swap": {"size": 1, "filename": "/swap"}}, warnings=["no swap: full"]),
}


@pytest.mark.parametrize("message", FAILURES)
def test_a_failure(message):
    [failure] = [finding for finding in first_boot(FAILURES[message]) if finding.is_failure]
    assert message in failure.message


WARNINGS = {
    "plain data": ended("role=web"),
    "drops the runcmd": ended(multipart(cloud_config(runcmd=["a"]), cloud_config(runcmd=["b"]))),
    "packages had no effect": asking({"packages": ["nginx"]}),
    "/scratch is not mounted": asking({"mounts": [["/dev/xvdb", "/scratch", "auto", "nofail"]]}),
    "/mnt is not mounted": asking({"mounts": [["ephemeral0", "/mnt"]]}),
    'cloud-init warned "Failed to post phone home data': ended(log=logged("Failed to post phone home data to x")),
}


@pytest.mark.parametrize("message", WARNINGS)
def test_a_warning(message):
    assert_findings(first_boot(WARNINGS[message]), warning=message)


CLEAN = {
    "a script": ended(),
    "no userdata": ended(parts=[]),
    "userdata that a script has wiped": ended(parts=None, has_final_message=False),
    "no final message in the list": ended(modules={"scripts_user": ""}, has_final_message=False),
    "lists of modules that cannot be read": ended(modules=None),
    "only the None source": ended(datasource="DataSourceNone", image_config={"datasource_list": ["None"]}),
    "an empty cloud-config": ended("#cloud-config\n", log=logged(NOT_MERGED)),
    "a debug line that reads as a failure": ended(log=[LogEntry("DEBUG", "Package upgrade failed", True)]),
}


@pytest.mark.parametrize("name", CLEAN)
def test_nothing_is_found(name):
    assert first_boot(CLEAN[name]) == []


@pytest.mark.parametrize(
    ("host", "records", "message"),
    [
        (Host(last_script="part-001", is_script_running=True), ended(), "stopped in script part-001"),
        (Host(was_given_userdata=True), ended(parts=[]), "never got the userdata"),
        (Host(unexecutable_scripts=["runcmd"]), ended(), "noexec"),
    ],
)
def test_the_host_can_show_a_failure_that_the_records_hide(host, records, message):
    assert first_boot(records) == []
    assert_findings(first_boot(records, host), failure=message)


@pytest.mark.parametrize(("mounted", "failure"), [(["/data"], ""), ([], "/data is not mounted")])
def test_a_mount_is_judged_by_whether_it_is_there_at_the_end(mounted, failure):
    records = asking({"mounts": [["/dev/xvdf", "/data", "xfs", "defaults"]]}, errors=[MOUNT_FAILED])
    host = Host(disks=Disks(mounted=frozenset(mounted), in_fstab=frozenset(["/data"])))
    assert_findings(first_boot(records, host), failure=failure, warning="module mounts failed")


def test_an_ignored_module_is_a_warning_and_no_other_is():
    findings = judge.with_ignored(first_boot(ended(errors=[FILE_FAILED, SCRIPT_FAILED])), ["write-files"])
    assert_findings(findings, failure="script part-001", warning="write_files")


FIRST_BOOT = ended(semaphores=scripts_begun(Age.THIS_BOOT))
SECOND_BOOT = ended(semaphores=scripts_begun(Age.EARLIER_BOOT))
ENDED_WELL = history_of(FIRST_BOOT, [], has_ended=True, unfinished_module="")
CUT_OFF = history_of(FIRST_BOOT, [], has_ended=False, unfinished_module="scripts_user")
FAILED = ENDED_WELL._replace(failures=(Finding("script part-001 failed", module="scripts_user"),))
AFTER_A_REBOOT = {
    "the scripts had ended": (ENDED_WELL, SECOND_BOOT, ""),
    "they had ended, and turned cloud-init off": (ENDED_WELL, Records(), ""),
    "they were cut off": (CUT_OFF, SECOND_BOOT, "stopped cloud-init in module scripts_user"),
    "they were cut off, and turned cloud-init off": (CUT_OFF, Records(), "not running"),
    "the power was cut in them": (History(), SECOND_BOOT, "stopped cloud-init in module scripts_user"),
    "they were cut off, and ran again": (CUT_OFF, FIRST_BOOT, ""),
    "they run at every boot": (History(), SECOND_BOOT._replace(modules={**MODULES, "scripts_user": "always"}), ""),
    "they had failed": (FAILED, SECOND_BOOT, "script part-001 failed, before a reboot"),
    "they had failed, and ran again": (FAILED, FIRST_BOOT, ""),
    "they ran long before the launch": (History(), ended(semaphores=scripts_begun(Age.LONG_AGO)), ""),
    "only the log has the error": (
        History(),
        ended(log=logged("Running module write_files (<module>) failed", is_from_this_boot=False)),
        "module write_files failed, before a reboot",
    ),
}


@pytest.mark.parametrize("name", AFTER_A_REBOOT)
def test_after_a_reboot(name):
    history, records, failure = AFTER_A_REBOOT[name]
    assert_findings(judge.judge_launch(records, Host(), history, is_first_boot=False), failure=failure)


@pytest.mark.parametrize(
    ("userdata", "failure"),
    [
        (script("install-driver", "reboot"), "stopped before the reboot"),
        (script("/sbin/shutdown -r +1"), "stopped before the reboot"),
        (script("shutdown --no-wall --reboot now"), "stopped before the reboot"),
        (script("systemctl reboot"), "stopped before the reboot"),
        (multipart(cloud_config(power_state={"mode": "reboot"}), script("true")), "stopped before the reboot"),
        (script("telinit 6"), "stopped before the reboot"),
        (script("echo 'stage #1 is done' && reboot"), "stopped before the reboot"),
        (script("echo 'no shutdown is due'", "reboot"), "stopped before the reboot"),
        (script("echo reboot | at now"), "stopped before the reboot"),
        (script("job", "shutdown -h now"), ""),
        (script("job || reboot", "telinit 0"), ""),
        (script("job || reboot", "echo 'job #1 is done'; poweroff"), ""),
        (script("echo 'This needs no reboot'", "./job-that-ends-the-host"), ""),
        (script("job || reboot", "poweroff"), ""),
        (script("./job-that-ends-the-host  # It needs no reboot."), ""),
        (script("echo '@reboot root job' >/etc/cron.d/job", "job --no-reboot"), ""),
    ],
)
def test_a_power_off_does_not_stand_in_for_the_userdatas_reboot(userdata, failure):
    records = ended(userdata, semaphores=scripts_begun(Age.THIS_BOOT))
    host = Host(is_going_down=True, is_powering_off=True)
    assert_findings(first_boot(records, host), failure=failure)


@pytest.mark.parametrize(
    "records",
    [
        ended(script("reboot"), semaphores=scripts_begun(Age.EARLIER_BOOT)),
        asking({"bootcmd": ["true"], "runcmd": ["reboot"]}, semaphores=scripts_begun(Age.EARLIER_BOOT)),
        ended(script("[ -e /stage-1 ] || reboot", "./job"), modules={**MODULES, "scripts_user": "always"}),
    ],
)
def test_a_power_off_is_no_failure_once_the_reboot_has_come(records):
    host = Host(is_going_down=True, is_powering_off=True)
    assert_findings(judge.judge_launch(records, host, ENDED_WELL, is_first_boot=False))


def test_a_script_that_first_runs_in_a_later_boot_still_needs_its_reboot():
    records = ended(script("reboot"), semaphores=scripts_begun(Age.THIS_BOOT))
    host = Host(is_going_down=True, is_powering_off=True)
    findings = judge.judge_launch(records, host, History(), is_first_boot=False)
    assert_findings(findings, failure="stopped before the reboot")


@pytest.mark.parametrize(
    ("records", "failure", "warning"),
    [
        (asking({"write_files": [{}]}, errors=[FILE_FAILED], has_result=False), "write_files", ""),
        (ended(errors=[FILE_FAILED], has_result=False), "", "write_files"),
        (ended(has_result=False), "", ""),
    ],
)
def test_a_plain_run_answers_only_for_what_the_userdata_asked_for(records, failure, warning):
    assert_findings(judge.judge_so_far(records), failure, warning)


@pytest.mark.parametrize(
    ("frequency", "fields", "failure"),
    [
        ("always", {"errors": [SCRIPT_FAILED]}, "script part-001 failed"),
        ("always", {"has_result": False}, "before its end"),
        ("always", {}, ""),
        ("", {"has_result": False}, ""),
    ],
)
def test_on_the_way_out_of_a_pool_only_what_runs_again_counts(frequency, fields, failure):
    records = ended(modules={"scripts_user": frequency}, semaphores=scripts_begun(Age.EARLIER_BOOT), **fields)
    assert_findings(judge.judge_later_boot(records, Host()), failure=failure)


def test_on_the_way_out_of_a_pool_a_script_that_was_left_for_every_boot_counts():
    config = {"write_files": [{"path": "/var/lib/cloud/scripts/per-boot/join"}]}
    error = "('scripts-per-boot', RuntimeError('Runparts: 1 failures (join) in 1 attempted commands'))"
    assert_findings(judge.judge_later_boot(asking(config, errors=[error]), Host()), failure="script join failed")


def test_only_the_log_of_this_launch_counts():
    day = 24 * 3600
    log = "".join(f"1970-01-{date:02} 00:00:00,000 - util.py[WARNING]: on day {date}\n" for date in (2, 10, 20, 30))
    entries = entries_between(log, since=5 * day, booted_at=15 * day, now=25 * day)
    assert [(entry.text, entry.is_from_this_boot) for entry in entries] == [("on day 10", False), ("on day 20", True)]
