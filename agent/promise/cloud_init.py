"""Whether cloud-init ended well. Its own result is no proof: one that was stopped in mid-script can list no error."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

ABSENT = "cloud-init is not running in this boot"
_STAGES = ("init-local", "init", "modules:config", "modules:final")
_BANNER = re.compile(rf"\]: Cloud-init v\. \S+ running '({'|'.join(_STAGES)})' at")
_UPGRADE_REBOOT = "Rebooting after upgrade or install per"
_ERRORS = {
    r"\]: Running module (\S+) \(.*\) failed$": "module {} failed",
    r"\]: (Package \w+ failed|Fail.* to install packages.*)$": "{}",
}
# It only warns of these, though a part of the userdata failed or never ran.
_UNREPORTED = {
    r"\]: Boothooks script \S*/(\S+) execution error$": "boothook {} failed",
    r"(?s)\]: Failed loading yaml blob.{0,4000}?Failed at merging in cloud config part from ([^\s:]+)": (
        "the cloud-config in {} is not valid YAML, so none of it ran"
    ),
    r"\]: Ignoring jinja template for \S*?([^/\s:]+)[:.] ": "the template {} could not be rendered, so it did not run",
    r"\]: Failed calling handler (\w+)": "{} could not take a part of the userdata",
    # Plain data is left alone, rightly. The last two are the first two in base64.
    r"\]: Unhandled non-multipart .*?(#!|cloud-config|IyEv|I2Nsb3Vk)": (
        'the userdata did not run, as "{}" is not its exact start: look for a byte-order mark, or base64 done twice'
    ),
}


class Stage(NamedTuple):
    """One of this boot's, from cloud-init's status."""

    name: str
    has_finished: bool
    errors: Sequence[str] = ()


class Boot(NamedTuple):
    """One of this instance's, from cloud-init's log. Nothing else of an earlier boot is kept."""

    errors: Sequence[str] = ()
    unreported: Sequence[str] = ()
    module: str = ""  # the last that began
    has_ended: bool = False
    is_frozen: bool = False  # the log stops as a script begins: that may have mounted a copy over it
    goes_on: bool = False  # the next boot makes up for whatever a reboot cut off
    power_state: str = ""  # the command that it runs after its end
    scripts_written: Sequence[str] = ()
    scripts_run: Sequence[str] = ()


class Report(NamedTuple):
    stages: Sequence[Stage] = ()  # those that began
    has_result: bool = False
    has_said_goodbye: bool = False  # its `final-message` module has run, which comes after every script
    boots: Sequence[Boot] = ()  # empty if its log is turned off, or gone


def why_failed(report: Report, reboots: int, has_passed: bool = False) -> str:
    """Asked once it will do no more in this boot. `reboots` are those since the run began, or last saw it pass."""
    earlier = report.boots[:-1] if report.stages else report.boots
    if len(earlier) < reboots:
        return "a reboot or a power cut came while cloud-init was at work, and its log does not say how far it got"
    before_run = len(earlier) - reboots
    earlier = earlier[before_run if has_passed else _long_done(earlier[:before_run]) :]
    if why := next(filter(None, map(_why_earlier_boot_failed, earlier)), ""):
        return why
    if not report.stages:  # userdata may turn cloud-init off for later boots
        return "" if (earlier[-1].has_ended if earlier else has_passed) else ABSENT
    errors = errors_so_far(report)
    errors += [f"it died in its {stage.name} stage" for stage in report.stages[:-1] if not stage.has_finished]
    if not _has_ended(report):
        errors.append(f"it was stopped {place(report)}, before its end")
    return "; ".join(errors or _scripts_left_out(report.boots))


def errors_so_far(report: Report) -> list[str]:
    """Of this boot. The status has a stage's errors only once the stage is over, but it says more of them."""
    errors = [_in_words(error) for stage in report.stages for error in stage.errors]
    if not (report.stages and report.boots):
        return errors
    boot = report.boots[-1]
    return [*(errors or (() if report.has_result else boot.errors)), *boot.unreported]


def place(report: Report) -> str:
    if report.stages and report.boots and report.boots[-1].module:
        return f"in module {report.boots[-1].module}"
    return f"in its {report.stages[-1].name} stage" if report.stages else "before its first stage"


def boots_in(log: str, instance_id: str) -> list[Boot]:
    """From this instance's first. Those before it are the image builder's."""
    texts, last, pieces = list[str](), len(_STAGES), _BANNER.split(log)
    for stage, text in zip(pieces[1::2], pieces[2::2]):
        if _STAGES.index(stage) <= last:
            texts.append("")
        texts[-1] += f"<{stage}>{text}"
        last = _STAGES.index(stage)
    firsts = [number for number, text in enumerate(texts) if f"instance id: {instance_id}. new=True" in text]
    return [_boot(text) for text in texts[firsts[-1] :]] if firsts else []


def _boot(text: str) -> Boot:
    has_ended = bool(re.search(r"\]: Ran \d+ modules with", text.partition("<modules:final>")[2]))
    is_upgrade = _UPGRADE_REBOOT in text and not has_ended
    modules = re.findall(r"\]: Running module (\S+) \(.*\) with frequency (\S+)", text)
    repeated = [name.replace("-", "_") if frequency == "always" else "" for name, frequency in modules or [("", "")]]
    is_repeated = "scripts_user" in repeated or (repeated[-1] in ("bootcmd", "scripts_per_boot") and not has_ended)
    errors = _found(_ERRORS, text.partition(_UPGRADE_REBOOT)[0] if is_upgrade else text)
    if not (is_upgrade or is_repeated):  # else that is only the shutdown stopping it
        errors += _found({r"\]: failed stage (\S+)$": "stage {} failed"}, text)
    power_state = re.search(r"\]: After pid \d+ ends, will execute: (.*)", text)
    is_called_off = re.search(r"\]: check_condition .*(condition not met|do not apply change)", text)
    return Boot(
        errors=errors,
        unreported=_found(_UNREPORTED, text),
        module=modules[-1][0] if modules else "",
        has_ended=has_ended,
        is_frozen="]: Running command [" in text.rstrip().rpartition("\n")[2],
        goes_on=is_upgrade or is_repeated,
        power_state=power_state[1] if power_state and not is_called_off else "",
        scripts_written=re.findall(r"\]: Writing to \S*/instances?/(?:[^/\s]+/)?scripts/([^/\s]+) - ", text),
        scripts_run=re.findall(r"\]: Running command \['\S*/scripts/([^/\s]+)'\]", text),
    )


def _has_ended(report: Report) -> bool:
    if not report.has_result:
        return False
    return report.has_said_goodbye or all(boot.has_ended or boot.is_frozen for boot in report.boots[-1:])


def _long_done(before_run: Sequence[Boot]) -> int:
    """How many of these are no concern of the run's, as when the line was added to an old instance's userdata."""
    return max((n + 1 for n, boot in enumerate(before_run) if boot.has_ended and not boot.power_state), default=0)


def _scripts_left_out(boots: Sequence[Boot]) -> list[str]:
    if not (boots and boots[-1].has_ended):
        return []
    names = {name for boot in boots for name in boot.scripts_written}
    names -= {name for boot in boots for name in boot.scripts_run}
    causes = "look for a noexec mount, and for a cloud_final_modules without scripts-user"
    return [f"script {', '.join(sorted(names))} never ran: {causes}"] if names else []


def _found(table: dict[str, str], text: str) -> list[str]:
    found = (words.format(name) for pattern, words in table.items() for name in re.findall(pattern, text, re.M))
    return list(dict.fromkeys(found))


def _why_earlier_boot_failed(boot: Boot) -> str:
    if boot.errors or boot.unreported:
        return "; ".join([*boot.errors, *boot.unreported]) + ", before a reboot"
    if boot.goes_on or (boot.has_ended and boot.power_state):
        return ""
    # After a power cut, an end in the log does not show that the scripts' work reached the disk.
    where = "as it ended" if boot.has_ended or not boot.module else f"in module {boot.module}"
    return f"a reboot or a power cut stopped it {where}, and it never runs userdata twice"


def _in_words(error: str) -> str:
    """It stores a failed module as the text of a Python tuple: its name, and the exception."""
    if not (failed := re.fullmatch(r"\('([^']+)', \w+\((.*)\)\)", error, re.S)):
        return error
    if scripts := re.search(r"Runparts: \d+ failures \((.*)\) in", failed[2]):
        return f"script {scripts[1].replace(',', ', ')} failed in module {failed[1]}"
    detail = re.sub(r"""(?s)^(['"])(.*)\1$""", r"\2", failed[2]).replace("\\n", " ")
    return f"module {failed[1]} failed: {detail}"
