"""The failures that cloud-init itself tells of: as errors in its status, or only as warnings."""

from __future__ import annotations

import re
from collections.abc import Iterator

from agent.host.process import describe_exit
from agent.userdata.cloud_config import PACKAGES_MODULE, module_name, valid_cloud_configs
from agent.userdata.findings import Finding
from agent.userdata.log import ScriptExit, script_exit_in
from agent.userdata.parts import TEMPLATE
from agent.userdata.records import Records

BOOTHOOK = "boothook"  # It is not a module, but `--ignore` takes it for one.
# The status holds a failed module as the text of a Python tuple: the module's name, and the exception.
_MODULE_ERROR = re.compile(r"\('([^']+)', \w+\((.*)\)\)", re.DOTALL)
_FAILED_SCRIPTS = re.compile(r"Runparts: \d+ failures \((.*)\) in")
_EXIT_CODE = re.compile(r"Exit code: (-?\d+)")
_CANNOT_START = re.compile(r"\[Errno (2|8|13)\]|Exec format error")
_LONGEST_DETAIL = 200
_ASK_VALIDATE = "check the userdata with `bootstrap-agent validate`"


def reported_errors(records: Records) -> list[Finding]:
    """Of this boot. The status has a stage's errors only once that stage is over, so the log adds the newest."""
    findings = [finding for stage in records.stages for error in stage.errors for finding in _of_error(error, records)]
    reported_modules = {finding.module for finding in findings}
    warnings = [warning for stage in records.stages for warning in stage.warnings]
    warnings += [entry.text for entry in records.log if entry.is_warning and entry.is_from_this_boot]
    logged = [finding for warning in warnings if (finding := _of_warning(warning, records))]
    if not records.has_result:
        logged += [
            _failed_script(one.script, one.module, one) for one in _script_exits(records) if one.is_from_this_boot
        ]
    findings += [finding for finding in logged if not (finding.module and finding.module in reported_modules)]
    return list(dict.fromkeys(findings))


def errors_logged_in_earlier_boots(records: Records) -> list[Finding]:
    """cloud-init's status forgets them, and the launch may have begun only after the reboot."""
    warnings = [entry.text for entry in records.log if entry.is_warning and not entry.is_from_this_boot]
    findings = [finding for warning in warnings if (finding := _of_warning(warning, records))]
    return list(dict.fromkeys(findings))


def other_warnings(records: Records) -> Iterator[Finding]:
    """Only the start of each, as the rest may quote the userdata, and anyone on the host can read the status."""
    starts = []
    for entry in records.log:
        is_told_elsewhere = entry.text.startswith(("Unhandled ", "Failed at merging", "Failed to run module"))
        is_current = entry.is_warning and entry.is_from_this_boot  # A shutdown makes cloud-init warn of much.
        if is_current and not is_told_elsewhere and not _of_warning(entry.text, records):
            starts.append(re.split(r"[:\n]|\. ", entry.text)[0][:_LONGEST_DETAIL])
    if starts:
        quoted = "; ".join(f'"{start}"' for start in list(dict.fromkeys(starts))[:3])
        yield Finding(f"cloud-init warned {quoted}", "see /var/log/cloud-init.log", is_failure=False)


def has_warned(records: Records, words: str) -> bool:
    warnings = [warning for stage in records.stages for warning in stage.warnings]
    warnings += [entry.text for entry in records.log if entry.is_warning]
    return any(words in warning for warning in warnings)


def _of_error(error: str, records: Records) -> Iterator[Finding]:
    if error.startswith("sys.exit("):  # It was stopped by a signal, which the judge tells in other words.
        return
    module_error = _MODULE_ERROR.fullmatch(error)
    if not module_error:
        yield Finding(f"cloud-init failed: {_summary(error)}", detail=error)
        return
    module = module_name(module_error[1])
    detail = re.sub(r"""(?s)^(['"])(.*)\1$""", r"\2", module_error[2]).replace("\\n", "\n")
    if scripts := _FAILED_SCRIPTS.search(detail):
        exits = {one.script: one for one in _script_exits(records)}
        for script in scripts[1].split(","):
            yield _failed_script(script, module, exits.get(script))
    elif exit_code := _EXIT_CODE.search(detail):
        what, hint = describe_exit(int(exit_code[1]))
        yield Finding(f"module {module} failed: {what}", hint, module=module, detail=_stderr_in(detail))
    else:
        yield Finding(f"module {module} failed: {_summary(detail)}", module=module)


def _of_warning(warning: str, records: Records) -> Finding | None:
    """These say that something which the userdata asked for has failed, or will never run."""
    if found := re.match(r"Running module (\S+) \(.*\) failed", warning):
        module = module_name(found[1])
        return Finding(f"module {module} failed", module=module)
    if re.match(r"Package \w+ failed|Fail.* to install packages", warning):
        return Finding(f"module {PACKAGES_MODULE} failed", module=PACKAGES_MODULE)
    if found := re.match(r"Boothooks script \S*/(\S+) execution error", warning):
        return Finding(f"boothook {found[1]} failed", module=BOOTHOOK)
    if found := re.match(r"Ignoring jinja template for \S*?([^/\s:]+)[:.] ", warning):
        return Finding(f"the template {found[1]} could not be rendered, so it did not run")
    has_template = any(part.type == TEMPLATE for part in records.parts or ())
    if has_template and warning.startswith("Failed loading yaml blob"):
        return Finding("a cloud-config is not valid YAML once its template is rendered, so none of it ran")
    found = re.match(r"Failed at merging in cloud config part from ([^:\n]+)", warning)
    if found and _is_sound_cloud_config(found[1], records):
        return Finding(f"cloud-init could not read the cloud-config in {found[1]}, so none of it ran", _ASK_VALIDATE)
    if found := re.match(r"Failed calling handler (\w+)", warning):
        return Finding(f"cloud-init's {found[1]} could not take a part of the userdata", _ASK_VALIDATE)
    return None


def _is_sound_cloud_config(name: str, records: Records) -> bool:
    """cloud-init warns of an empty one in the same words, and one that is not YAML is told of elsewhere."""
    return any(part.name == name and config for part, config in valid_cloud_configs(records.parts or ()))


def _script_exits(records: Records) -> list[ScriptExit]:
    return [found for entry in records.log if (found := script_exit_in(entry))]


def _failed_script(script: str, module: str, ending: ScriptExit | None) -> Finding:
    finding = Finding(f"script {script} failed", module=module, script=script)
    if not ending:
        return finding
    if ending.status is None and not _CANNOT_START.match(ending.reason):
        return finding._replace(message=f"script {script} failed: {_summary(ending.reason)}")
    if ending.status is None:
        hint = "its very first line must be #! and the path of an interpreter that is installed"
        return finding._replace(message=f"script {script} could not be started: {_summary(ending.reason)}", hint=hint)
    what, hint = describe_exit(ending.status)
    return finding._replace(message=f"script {script} failed: {what}", hint=hint)


def _summary(detail: str) -> str:
    """Its first line, up to any list or mapping: cloud-init quotes a whole `runcmd` that it cannot use."""
    return re.split(r"\n| \[| \{|: b'", detail.strip())[0][:_LONGEST_DETAIL]


def _stderr_in(detail: str) -> str:
    """Where cloud-init has captured a command's output, it is in the error and not in the output log."""
    stderr = detail.partition("\nStderr: ")[2]
    return "" if stderr.strip() == "-" else stderr
