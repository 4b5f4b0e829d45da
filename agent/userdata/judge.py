"""The one judge of userdata. It decides from cloud-init's records and from the host, and does no I/O itself."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from agent.userdata.cloud_config import as_list, lost_lists, module_name, modules_of_key
from agent.userdata.disks import DISK_MODULES, Disks, missing_disks
from agent.userdata.errors import BOOTHOOK, has_warned, other_warnings, reported_errors
from agent.userdata.findings import ABSENT, Finding
from agent.userdata.parts import PER_BOOT_SCRIPT, SCRIPT_MODULES
from agent.userdata.reboots import History, earlier_failures, may_power_off, may_reboot
from agent.userdata.records import Records
from agent.userdata.unrun import unrun_parts

_WIPED = Finding(
    "cloud-init's status was removed while it ran, as by `cloud-init clean`, so there is no telling how it ended",
    "keep /var/lib/cloud/data; to run the scripts again, remove only instance/sem/config_scripts_user",
)
_COMMAND_KEYS = ("bootcmd", "runcmd")
_OTHER_KEYS_THAT_NEED_A_MODULE = ("write_files", "packages", "package_upgrade", "mounts", "fs_setup", "power_state")


class Host(NamedTuple):
    """What the agent has seen for itself."""

    last_script: str = ""  # The last that cloud-init was seen to run in this boot.
    is_script_running: bool = False
    unexecutable_scripts: Collection[str] = ()
    was_given_userdata: bool = False  # IMDS has userdata that is meant to run. Asked only if cloud-init has none.
    is_going_down: bool = False
    is_powering_off: bool = False  # The power-off has begun. One that is only scheduled was asked for on the host.
    disks: Disks = Disks()


def judge_launch(records: Records, host: Host, history: History, *, is_first_boot: bool) -> list[Finding]:
    """For a launch that awaits cloud-init, once that will do no more in this boot."""
    findings = list(earlier_failures(records, history, is_first_boot=is_first_boot))
    if not records.stages and records.began_at:
        return [*findings, _WIPED]
    if not records.stages:  # Userdata may turn cloud-init off for later boots.
        return findings if history.has_ended else [*findings, ABSENT]
    if records.parts is None and not is_first_boot and history == History():
        findings.append(Finding("a reboot or a power cut came, and cloud-init has no record of how far it had got"))
    findings += _missing_userdata(records, host)
    findings += _unrun_parts(records)
    findings += _errors_unless_mended(records)
    if not has_reached_its_end(records, host):
        return [*findings, *_early_end(records, host)]
    findings += _left_out(records, host)
    has_swap_failed = has_warned(records, "swap")
    findings += missing_disks(records.config, host.disks, has_swap_failed=has_swap_failed)
    findings += _idle_power_state(records, host)
    findings += _lost_reboot(records, host, is_first_boot)
    findings += other_warnings(records)
    return findings


def lasting_failures(records: Records, history: History, *, is_first_boot: bool) -> list[Finding]:
    """Those that the next boot could not find for itself."""
    findings = [*earlier_failures(records, history, is_first_boot=is_first_boot), *_errors_unless_mended(records)]
    return [finding for finding in findings if finding.is_failure]


def judge_so_far(records: Records) -> list[Finding]:
    """For a plain `run` and for cfn-signal, which cloud-init is still waiting for."""
    return [*_unrun_parts(records), *_errors_in(records.asked_for, records)]


def judge_later_boot(records: Records, host: Host) -> list[Finding]:
    """On the way out of a warm pool. Only what the userdata runs at every boot is still to be judged."""
    # Userdata often writes a script into cloud-init's per-boot folder, and no part or key shows that.
    findings = list(_errors_in({*records.asked_for, SCRIPT_MODULES[PER_BOOT_SCRIPT]}, records))
    runs_again = any(map(records.runs_in_this_boot, records.asked_for))
    if runs_again and not has_reached_its_end(records, host):
        findings += _early_end(records, host)
    return findings


def with_ignored(findings: Iterable[Finding], ignored: Collection[str]) -> list[Finding]:
    """`--ignore` turns a module's failure into a warning."""
    modules = {module_name(name) for name in ignored}
    return [finding._replace(is_failure=False) if finding.module in modules else finding for finding in findings]


def has_reached_its_end(records: Records, host: Host) -> bool:
    """A result is no proof: from release 25, cloud-init writes one with no error when TERM stops it in a script."""
    if not records.has_result or host.is_script_running:
        return False
    if any(not stage.has_finished or stage.was_stopped for stage in records.stages):
        return False
    is_listed = "final_message" in (records.modules or ())
    expects_final_message = is_listed and records.runs_at_every_boot("final_message") and records.parts is not None
    return records.has_final_message or not expects_final_message


def place_of(records: Records, host: Host) -> str:
    if host.last_script:
        return f"in script {host.last_script}"
    unfinished = [stage for stage in records.stages if not stage.has_finished] or records.stages[-1:]
    return f"in its {unfinished[0].name} stage" if unfinished else "before its first stage"


def _early_end(records: Records, host: Host) -> Iterator[Finding]:
    cause = "the shutdown stopped cloud-init" if host.is_going_down else "cloud-init was stopped"
    yield Finding(f"{cause} {place_of(records, host)}, before its end", script=host.last_script)


def _missing_userdata(records: Records, host: Host) -> Iterator[Finding]:
    other_sources = [str(name) for name in as_list(records.setting("datasource_list")) if name != "None"]
    has_only_none = records.setting("datasource_list") and not other_sources
    is_empty = records.parts is not None and not records.parts
    if records.datasource.startswith("DataSourceNone") and not has_only_none:
        message = "cloud-init never got the userdata: it found no data source, and fell back to DataSourceNone"
        yield Finding(message, "check that IMDS answers early in the boot, and the image's datasource_list")
    elif is_empty and (host.was_given_userdata or has_warned(records, "Failed fetching userdata")):
        yield Finding("cloud-init never got the userdata that this instance was given", "see /var/log/cloud-init.log")
    elif records.setting("allow_userdata") is False and records.asked_for:
        yield Finding("cloud-init does not run the userdata, as the image sets allow_userdata: false")


def _unrun_parts(records: Records) -> Iterator[Finding]:
    yield from unrun_parts(records.parts or (), has_handlers=records.has_handlers)
    yield from lost_lists(records.parts or ())


def _errors_unless_mended(records: Records) -> Iterator[Finding]:
    """A script may yet mount what the `mounts` module could not, so that module is judged by what is mounted."""
    for finding in reported_errors(records):
        is_judged_by_result = finding.module in DISK_MODULES and finding.module in records.asked_for
        yield finding._replace(is_failure=False) if is_judged_by_result else finding


def _errors_in(modules: Collection[str], records: Records) -> Iterator[Finding]:
    """An error in any other module is the image's, and only a warning."""
    asked_for = {*modules, BOOTHOOK}
    for finding in _errors_unless_mended(records):
        is_the_images = bool(finding.module) and finding.module not in asked_for
        yield finding._replace(is_failure=False) if is_the_images else finding


def _left_out(records: Records, host: Host) -> Iterator[Finding]:
    """A list of modules in the userdata takes the place of the image's, and few who write one know that."""
    hint = "a list such as cloud_final_modules replaces the image's whole list"
    for part in records.parts or ():
        module = SCRIPT_MODULES.get(part.type, "")
        if module and records.is_left_out(module):
            yield Finding(f"script {part.name} never ran, as module {module} is not listed", hint, module=module)
    for key in (*_COMMAND_KEYS, *_OTHER_KEYS_THAT_NEED_A_MODULE):
        needed = [module for module in modules_of_key(key) if module != "write_files_deferred"]
        missing = [module for module in needed if records.is_left_out(module)]
        if records.config.get(key) and missing:
            message = f"the userdata's {key} had no effect, as module {missing[0]} is not listed"
            yield Finding(message, hint, is_failure=key in _COMMAND_KEYS, module=missing[0])
    for script in host.unexecutable_scripts:
        message = f"script {script} never ran, as /var/lib/cloud is on a noexec mount"
        yield Finding(message, "mount it without noexec", module="scripts_user")


def _idle_power_state(records: Records, host: Host) -> Iterator[Finding]:
    """The userdata's `power_state` is merged into the image's, in which Amazon Linux 2023 has a `condition`."""
    own = records.config.get("power_state")
    images = records.image_config.get("power_state")
    if not (isinstance(own, dict) and isinstance(images, dict)):
        return
    has_images_condition = "condition" in images and "condition" not in own
    if has_images_condition and records.runs_in_this_boot("power_state_change") and not host.is_going_down:
        message = "the userdata's power_state had no effect, as the image's own condition was merged into it"
        yield Finding(message, "add `condition: true` to it", is_failure=False)


def _lost_reboot(records: Records, host: Host, is_first_boot: bool) -> Iterator[Finding]:
    """A stop from outside takes the place of the userdata's reboot, and must not pass for the end of a batch job."""
    if not host.is_powering_off or may_power_off(records):
        return

    modules = [module for module in records.asked_for if records.runs_in_this_boot(module)]
    if not is_first_boot:  # What runs at every boot has had its reboot.
        modules = [module for module in modules if not records.runs_at_every_boot(module)]
    if modules and may_reboot(records):
        yield Finding(
            "the host was stopped before the reboot that its userdata asks for",
            "look for a Spot interruption, or a stop by hand; end a batch job with `poweroff` in the userdata itself",
        )
