"""Finds the lines that explain a failure: the failed script's own, wherever it sent them, and none of cloud-init's."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from agent.deadline import Deadline
from agent.host.cloud_init import CloudInit, tail
from agent.host.units_state import journal_lines
from agent.redaction import SECRETS
from agent.userdata.findings import Finding
from agent.userdata.parts import LARGEST_USERDATA
from agent.userdata.scripts import Span, scripts_in

READ_BYTES = 4 << 20
MOST_LINES = 100
UNSURE_LINES = 3
_NOT_A_SCRIPTS = re.compile(
    rb"Cloud-init v\. "
    rb"|ci-info: "
    rb"|\d{4}-\d\d-\d\d [\d:,]+ - [\w.]+\[[A-Z]+\]: "
    rb"|bootstrap-agent (will signal|has a launch)"
)
_FAILURE_WARNING = re.compile(rb"(?m)^\d{4}-\d\d-\d\d [\d:,]+ - [\w.]+\[WARNING\]: (.*)")
_ASSIGNMENT = re.compile(r"""(?m)^[ \t]*(?:export |readonly )?(\w+)=["']?([^\s"';]+)""")
# A group of commands writes a log only if its errors go there too. Otherwise it writes data, which may be secret.
_REDIRECTING_LINE = re.compile(r"(?m)^[ \t]*(?:exec|[})](?=.*(?:2>&1|&>|\|&)))[ \t]*(?:[12&]?>|\|).*")
_FILE = re.compile(r"""(?:\btee(?:[ \t]+-\S+)*[ \t]+|>[ \t]*)["']?(/[^\s"'|);]+)""")
_JOURNAL_TAG = re.compile(r"""\b(?:logger|systemd-cat)\b[^|]*?-t[ \t]*["']?([\w.-]+)""")


def explaining_lines(finding: Finding, cloud_init: CloudInit, spans: Mapping[str, Span], deadline: Deadline) -> bytes:
    """`spans` say where each script that was seen at work wrote in cloud-init's output log."""
    if finding.detail:
        return f"{finding.detail}\n".encode("utf-8", "replace")
    script = _path_of(finding, cloud_init)
    if script and (lines := _redirected_lines(script, deadline)):
        return _joined(lines[-MOST_LINES:])
    log = _OutputLog(cloud_init.output_log)
    start, end = log.boot_span(is_earlier=finding.is_from_earlier_boot)
    if script:
        start = max(start, log.data.rfind(b"Cloud-init v. ", start, log.final_stage_at(start, end)))
    end = log.failure_at(finding.module, start, end)
    has_later_script = script and script != scripts_in(script.parent)[-1]
    if script and has_later_script and finding.module:
        return _joined(log.lines_before_later_scripts(script.name, spans, start, end))
    return _joined(log.lines(start, end)[-MOST_LINES:])


class _OutputLog:
    def __init__(self, path: Path) -> None:
        self.data = tail(path, READ_BYTES)
        self._skipped = 0
        if len(self.data) == READ_BYTES:
            self.data = self.data.partition(b"\n")[2]  # Half of a secret could not be masked.
            self._skipped = path.stat().st_size - len(self.data)
        SECRETS.hide_traced(self.data)

    def boot_span(self, *, is_earlier: bool) -> tuple[int, int]:
        end = len(self.data)
        if is_earlier:
            end = self._boot_at(end) or end
        return self._boot_at(end), end

    def final_stage_at(self, start: int, end: int) -> int:
        return max(start, self.data.rfind(b" running 'modules:final'", start, end))

    def failure_at(self, module: str, start: int, end: int) -> int:
        """Where cloud-init warns that the module has failed. What follows is from other modules."""
        for warning in _FAILURE_WARNING.finditer(self.data, start, end):
            if module and module.encode() in warning[1].replace(b"-", b"_").lower():
                return warning.start()
        return end

    def lines(self, start: int, end: int) -> list[bytes]:
        return [line for line in self.data[start:end].splitlines() if not _NOT_A_SCRIPTS.match(line)]

    def lines_before_later_scripts(self, name: str, spans: Mapping[str, Span], start: int, end: int) -> list[bytes]:
        """Nothing marks where one script's output ends. The lines just after it was last seen may be its last."""
        seen_until = [span.end - self._skipped for script, span in spans.items() if script <= name]
        sure_end = min(max([start, *seen_until]), end)
        sure_end = self.data.rfind(b"\n", start, sure_end) + 1 or start
        sure = self.lines(start, sure_end)[-MOST_LINES:] if name in spans else []
        unsure = self.lines(sure_end, end)[:UNSURE_LINES]
        if not unsure:
            return sure
        return [*sure, b"[these are its last lines, or the first of the next script]", *unsure]

    def _boot_at(self, end: int) -> int:
        banner = self.data.rfind(b" running 'init' at ", 0, end)
        return self.data.rfind(b"\n", 0, max(banner, 0)) + 1


def _path_of(finding: Finding, cloud_init: CloudInit) -> Path | None:
    """With no script named, a failure of the scripts as a whole is taken to be in the last one."""
    own_scripts = scripts_in(cloud_init.instance_directory / "scripts")
    if not finding.script:
        return own_scripts[-1] if own_scripts and finding.module == "scripts_user" else None
    image_scripts = sorted(cloud_init.state_directory.glob("scripts/*/*"))
    return next((path for path in [*own_scripts, *image_scripts] if path.name == finding.script), None)


def _redirected_lines(script: Path, deadline: Deadline) -> list[bytes]:
    """Much userdata begins with `exec > >(tee FILE | logger -t TAG) 2>&1`, and cloud-init then sees no output."""
    text = tail(script, LARGEST_USERDATA).decode("utf-8", "replace")
    SECRETS.hide_named(text)
    variables = dict(_ASSIGNMENT.findall(text))
    for line in _REDIRECTING_LINE.findall(text):
        expanded = re.sub(r"\$\{?(\w+)\}?", lambda found: variables.get(found[1], found[0]), line)
        for path in _FILE.findall(expanded):
            if lines := _lines_of_file(path):
                return lines
        if tag := _JOURNAL_TAG.search(expanded):
            return _own_lines(journal_lines(f"--identifier={tag[1]}", 10 * MOST_LINES, deadline).encode())
    return []


def _lines_of_file(path: str) -> list[bytes]:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path) and not path.startswith(("/dev/", "/proc/")):
            data = tail(Path(path), READ_BYTES)
            return _own_lines(data.partition(b"\n")[2] if len(data) == READ_BYTES else data)
    return []


def _own_lines(data: bytes) -> list[bytes]:
    SECRETS.hide_traced(data)
    return [line for line in data.splitlines() if not _NOT_A_SCRIPTS.match(line)]


def _joined(lines: list[bytes]) -> bytes:
    return b"".join(line + b"\n" for line in lines)
