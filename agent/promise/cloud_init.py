"""Whether cloud-init ended well. Its own result is no proof: one that was stopped in mid-script can list no error."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

ABSENT = "cloud-init is not running in this boot"
_STAGES = ("init-local", "init", "modules:config", "modules:final")
_BANNER = re.compile(rf"Cloud-init v\. \S+ running '({'|'.join(_STAGES)})' at")
_UPGRADE_REBOOT = "Rebooting after upgrade or install per"
_ERRORS = {
    r"\]: Running module (\S+) \(.*\) failed$": "module {} failed",
    r"\]: failed stage (\S+)$": "stage {} failed",
    r"\]: (Package \w+ failed|Fail.* to install packages.*)$": "{}",
}
# It only warns of these, though a part of the userdata failed or never ran.
_UNREPORTED = {
    r"\]: Boothooks script \S*/(\S+) execution error$": "boothook {} failed",
    r"(?s)\]: Failed loading yaml blob.{0,4000}?Failed at merging in cloud config part from ([^\s:]+)": (
        "the cloud-config in {} is not valid YAML, so none of it ran"
    ),
    r"\]: Ignoring jinja template for \S*?([^/\s:]+)[:.] ": "the template {} could not be rendered, so it did not run",
    r"\]: skipping \S*/instance/scripts/(\S+) as its not executable": "script {} could not be executed",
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
    rebooted_to_upgrade: bool = False  # it goes on at the next boot
    power_state: str = ""  # the command that it runs after its end


class Report(NamedTuple):
    stages: Sequence[Stage] = ()  # those that began
    has_result: bool = False
    has_said_goodbye: bool = False  # its `final-message` module has run, which comes after every script
    boots: Sequence[Boot] = ()  # empty if its log is turned off, or gone


def why_failed(report: Report, watched: int) -> str:
    """Asked once it will do no more in this boot. The run has seen that many boots, with this one."""
    earlier = list(report.boots[:-1] if report.stages else report.boots)
    unwatched = len(earlier) - (watched - 1)
    if unwatched < 0:
        return "a reboot or a power cut came while cloud-init was at work, and its log does not say how far it got"
    # Userdata that had ended before the run began is not the run's concern.
    del earlier[: max((number + 1 for number in range(unwatched) if earlier[number].has_ended), default=0)]
    if why := next(filter(None, map(_why_earlier_boot_failed, earlier)), ""):
        return why
    if not report.stages:  # userdata may turn cloud-init off for later boots
        return "" if earlier and earlier[-1].has_ended else ABSENT
    boot = report.boots[-1] if report.boots else None
    has_ended = report.has_result and (report.has_said_goodbye or not boot or boot.has_ended)
    errors = errors_so_far(report)
    errors += [f"it died in its {stage.name} stage" for stage in report.stages[:-1] if not stage.has_finished]
    if not has_ended:
        errors.append(f"it was stopped {place(report)}, before its end")
    return "; ".join(errors)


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
    rebooted = _UPGRADE_REBOOT in text and not has_ended
    if rebooted:  # the shutdown may then stop it, with an error
        text = text.partition(_UPGRADE_REBOOT)[0]
    modules = re.findall(r"\]: Running module (\S+) \(.*\) with frequency", text)
    power_state = re.search(r"\]: After pid \d+ ends, will execute: (.*)", text)
    is_called_off = re.search(r"\]: check_condition .*(condition not met|do not apply change)", text)
    return Boot(
        _found(_ERRORS, text),
        _found(_UNREPORTED, text),
        modules[-1] if modules else "",
        has_ended,
        rebooted,
        power_state[1] if power_state and not is_called_off else "",
    )


def _found(table: dict[str, str], text: str) -> list[str]:
    found = (words.format(name) for pattern, words in table.items() for name in re.findall(pattern, text, re.M))
    return list(dict.fromkeys(found))


def _why_earlier_boot_failed(boot: Boot) -> str:
    if boot.errors or boot.unreported:
        return "; ".join([*boot.errors, *boot.unreported]) + ", before a reboot"
    if boot.rebooted_to_upgrade or (boot.has_ended and boot.power_state):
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
