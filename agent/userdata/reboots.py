"""What a launch keeps of cloud-init across a reboot. cloud-init's own status begins afresh at each boot."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from agent.userdata.cloud_config import PACKAGES_MODULE
from agent.userdata.errors import errors_logged_in_earlier_boots
from agent.userdata.findings import Finding
from agent.userdata.parts import SCRIPT_MODULES
from agent.userdata.records import Age, Records, Semaphore

# These end in a moment. If one has the newest semaphore, the reboot came in a later module that leaves none.
_QUICK_MODULES = ("runcmd", "write_files", "write_files_deferred", "users_groups", "ssh", "power_state_change")
_POWER_OFF_WORD = re.compile(rb"\b(poweroff|shutdown|halt|(tel)?init 0)\b")
_REBOOT_COMMAND = re.compile(rb"(?<![-\w@])(reboot|(tel)?init 6|shutdown\b[^\n;&|]* (-r|--reboot))(?![-\w])")
_COMMENT = re.compile(rb"(?m)(^|\s)#.*$")
# Text that goes into a pipe or a file is not matched, as it may be run later.
_PRINTED_MESSAGE = re.compile(rb"""\becho +('[^'\n]*'|"[^"\n]*")(?! *[|>])""")


class History(NamedTuple):
    """As the last boot that the launch saw out left it."""

    has_ended: bool = False  # Whether cloud-init had reached its end.
    failures: tuple[Finding, ...] = ()
    finished: tuple[str, ...] | None = ()  # The modules that had ended, as `_key` names them. None means all.

    @classmethod
    def from_json(cls, stored: Any) -> History:
        if not stored:
            return cls()
        if isinstance(stored, int):  # An earlier release stored only the boot in which cloud-init had ended well.
            return ENDED_WELL
        failures = tuple(Finding(*fields) for fields in stored["failures"])
        return cls(stored["has_ended"], failures, tuple(stored["finished"]))

    def has_seen_the_end_of(self, semaphore: Semaphore) -> bool:
        return self.finished is None or _key(semaphore) in self.finished


ENDED_WELL = History(has_ended=True, finished=None)


def history_of(records: Records, failures: list[Finding], *, has_ended: bool, unfinished_module: str) -> History:
    """For the next boot to judge by."""
    finished = [_key(semaphore) for semaphore in records.semaphores if semaphore.module != unfinished_module]
    return History(has_ended, tuple(failures), tuple(finished))


def module_at_work(records: Records, script_module: str, is_reboot_required: bool) -> str:
    """The module that a shutdown would cut off now. `script_module` is that of the last script that was seen to run."""
    if script_module:
        return script_module
    newest = [semaphore.module for semaphore in records.semaphores if semaphore.age is Age.THIS_BOOT][-1:]
    is_its_own_reboot = newest == [PACKAGES_MODULE] and is_reboot_required and _reboots_after_packages(records)
    return "" if is_its_own_reboot else "".join(newest)


def may_power_off(records: Records) -> bool:
    """Whether the userdata has a word that could have begun a power-off."""
    without_reboots = _REBOOT_COMMAND.sub(b"", _commands_of(records))
    return bool(_POWER_OFF_WORD.search(without_reboots))


def may_reboot(records: Records) -> bool:
    """Whether the userdata has a command that asks for a reboot."""
    return bool(_REBOOT_COMMAND.search(_commands_of(records)))


def earlier_failures(records: Records, history: History, *, is_first_boot: bool) -> Iterator[Finding]:
    """Those that still stand, as cloud-init has not run their module again. `is_first_boot` is of the launch."""
    noted_modules = {finding.module for finding in history.failures}
    logged = [finding for finding in errors_logged_in_earlier_boots(records) if finding.module not in noted_modules]
    for finding in [*history.failures, *logged]:
        if records.runs_in_this_boot(finding.module):
            continue
        if finding.is_from_earlier_boot:
            yield finding
        else:
            yield finding._replace(message=f"{finding.message}, before a reboot", is_from_earlier_boot=True)
    for module in _cut_off_modules(records, history, is_first_boot):
        yield Finding(
            f"a reboot or a power cut stopped cloud-init in module {module}, which it does not run again",
            "let the script end after it asks for the reboot",
            module=module,
            is_from_earlier_boot=True,
        )


def _cut_off_modules(records: Records, history: History, is_first_boot: bool) -> Iterator[str]:
    """A script must have been seen to end. Of any other module, it is proof enough that the next one began."""
    earlier = [semaphore for semaphore in records.semaphores if semaphore.age is Age.EARLIER_BOOT]
    for semaphore in earlier:
        module = semaphore.module
        if history.has_seen_the_end_of(semaphore) or module not in records.asked_for:
            continue
        if records.runs_in_this_boot(module):
            continue
        # The reboot that follows an upgrade comes before the scripts, and so before a launch that a script begins.
        is_its_own_reboot = module == PACKAGES_MODULE and is_first_boot and _reboots_after_packages(records)
        was_at_work = semaphore == earlier[-1] and module not in _QUICK_MODULES and not is_its_own_reboot
        if was_at_work or module in SCRIPT_MODULES.values():
            yield module


def _reboots_after_packages(records: Records) -> bool:
    return bool(records.setting("package_reboot_if_required") or records.setting("apt_reboot_if_required"))


def _commands_of(records: Records) -> bytes:
    text = b"\n".join(part.data for part in records.parts or ())
    without_messages = _PRINTED_MESSAGE.sub(b"", text)
    return _COMMENT.sub(b"", without_messages)


def _key(semaphore: Semaphore) -> str:
    return f"{semaphore.module} {semaphore.content}"
