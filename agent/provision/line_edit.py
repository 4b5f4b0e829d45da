"""Sets one line of a text, within one section."""

from __future__ import annotations

import re
from pathlib import PurePath

from agent.errors import AgentError
from agent.provision.sections import (
    TOP,
    Outline,
    Section,
    is_comment,
    is_ssh_header,
    is_sshd_config,
    outline,
    ssh_keyword,
    ssh_name,
)

_BYTE_ORDER_MARK = "\ufeff"
_UNIT_SECTIONS = ("Unit", "Service", "Socket", "Timer", "Mount", "Install")
# sshd adds up all the lines with one of these keywords. Of any other, it obeys the first that it reads.
_SSHD_LISTS = (
    *("acceptenv", "allowgroups", "allowusers", "denygroups", "denyusers", "hostcertificate", "hostkey"),
    *("include", "listenaddress", "match", "port", "subsystem"),
)


def with_line(text: str, line: str, match: re.Pattern[str] | None, section: str | None, path: PurePath) -> str:
    """One copy only, because sshd obeys the first of several and a shell the last."""
    if "\0" in text:
        raise AgentError("step_failed", f"{path} is not plain text: it holds NUL bytes", "if it is UTF-16, convert it")
    if "\r" in text and "\n" not in text:
        raise AgentError("step_failed", f"{path} ends its lines with CR alone", "convert them to LF first")
    mark = _BYTE_ORDER_MARK if text.startswith(_BYTE_ORDER_MARK) else ""
    file = _Text(text.removeprefix(mark), path)
    hits = [n for n, old in enumerate(file.lines) if old == line or (match and match.search(old))]
    if section is not None:
        file.set_in_named(section, line, hits)
    elif file.outline.style == "ssh" and not line[0].isspace() and not is_ssh_header(line, path):
        # Such a line is for everyone, so a block that happens to hold it does not count. An indented one is not.
        hits = [n for n in hits if file.outline.sections[n] == TOP or (match and match.search(file.lines[n]))]
        if not hits:
            file.refuse_empty_last_block()
        file.set_in(file.outline.sections[hits[0]] if hits else TOP, line, hits)
    elif hits:
        if is_comment(file.lines[hits[0]]):
            file.outline_as_if(hits[0], line)
        file.set_in(file.outline.sections[hits[0]], line, hits)
    elif file.outline.style == "flat":
        file.set_in(TOP, line, [])
    else:
        file.append(line)
    return mark + file.text()


def section_by_chance(text: str, line: str, match: re.Pattern[str], path: PurePath) -> str:
    """The section that the line will join only because it is the last, as nothing matches. Empty if there is none."""
    before = _Text(text.removeprefix(_BYTE_ORDER_MARK), path)
    if any(old == line or match.search(old) for old in before.lines):
        return ""
    after = outline([*before.lines, line], path)
    had_a_choice = len(set(after.sections) - {TOP}) > 1
    begins_section = len(before.lines) in after.headers
    if after.style == "ssh" or begins_section or not had_a_choice:
        return ""
    return after.sections[-1].name


class _Text:
    """It takes one change: the outline is not kept up."""

    def __init__(self, text: str, path: PurePath) -> None:
        self._path, self._ending = path, "\r\n" if "\r\n" in text else "\n"
        self._whole = re.findall(r"[^\n]*\n|[^\n]+", text)
        self.lines = [line.removesuffix("\n").removesuffix("\r") for line in self._whole]
        self.outline: Outline = outline(self.lines, path)

    def text(self) -> str:
        return "".join(self._whole)

    def append(self, *lines: str) -> None:
        if self._whole and not self._whole[-1].endswith("\n"):
            self._whole[-1] += self._ending
        self._whole += [line + self._ending for line in lines]

    def outline_as_if(self, number: int, line: str) -> None:
        """A comment's indent does not tell its section. That of the line which takes its place does."""
        after = outline([*self.lines[:number], line, *self.lines[number + 1 :]], self._path)
        if after.style == "nested":
            self.outline = after

    def refuse_empty_last_block(self) -> None:
        """An earlier edit has just begun it. A line that is meant for it must not go above it, and bind everyone."""
        last = max(number for number, line in enumerate(self.lines) if line.strip() and not is_comment(line))
        if last in self.outline.headers and (name := self.outline.sections[last].name) not in ("", "Host *"):
            hint = f'add section: "{name}" if the line belongs in it, or section: "" if it is for everyone'
            raise self._error(f'ends with the empty block "{name}"', hint)

    def set_in(self, section: Section, line: str, hits: list[int]) -> None:
        hits = [number for number in hits if self.outline.sections[number] == section]
        rival = self._sshd_rival(section, line, hits)
        if rival is not None:
            for number in hits:
                self._whole[number] = ""
            self._whole.insert(rival, line + self._ending)
            return
        if not hits:
            self._insert(section, line)
            return
        first = hits[0]
        for number in hits:
            # What a replaced line went on with would be read as a line of its own.
            for rest in () if line.endswith("\\") else self._continuation(number):
                self._whole[rest] = ""
            self._whole[number] = line + self._whole[number][len(self.lines[number]) :] if number == first else ""

    def set_in_named(self, name: str, line: str, hits: list[int]) -> None:
        header, name = self._header(name.strip())
        if outline([line], self._path).headers and outline([header, line], self._path).headers[-1] == 1:
            raise self._error(f'cannot hold "{line}" within a section, as it begins one', "leave out section")
        named = {section for section in self.outline.sections if section.name == name} if name else {TOP}
        if len(named) > 1:
            raise self._error(f"has {len(named)} sections {header}", "leave out section, and let match pick one")
        if named:
            self.set_in(named.pop(), line, [number for number in hits if number not in self.outline.headers])
            return
        for other in self.outline.sections:
            if other.name.lower() == name.lower():
                raise self._error(f'has no section "{name}"', f'did you mean "{other.name}"?')
        if outline([header], self._path).sections[0].name != name:  # or each run would add it again
            raise self._error(f'cannot have a section "{name}"', "check the name, or leave out section")
        gap = [""] if self.lines and self.lines[-1].strip() else []
        self.append(*gap, header, line)

    def _sshd_rival(self, section: Section, line: str, hits: list[int]) -> int | None:
        """The first line that sshd would obey instead: one with the same keyword, or an Include that may hold one."""
        keyword = ssh_keyword(line)
        if not keyword or keyword in _SSHD_LISTS or not is_sshd_config(self.lines, self._path):
            return None
        for number in range(hits[0] if hits else len(self.lines)):
            if self.outline.sections[number] == section and ssh_keyword(self.lines[number]) in (keyword, "include"):
                return number
        return None

    def _header(self, name: str) -> tuple[str, str]:
        """A section's first line as it would be written, and its name as the outline has it."""
        style = self.outline.style
        if not name:
            return "", ""
        if style == "nested":
            raise self._error("has no [sections], nor Match or Host blocks", "leave out section")
        if style != "ini" and is_ssh_header(name, PurePath("/ssh_config")):
            return name, ssh_name(name)
        if style == "ssh" or self._path.name in ("sshd_config", "ssh_config"):
            hint = "give the block's whole first line, such as section: Match User backup"
            raise self._error(f'cannot have a section "{name}"', hint)
        return name if name.startswith("[") else f"[{name}]", name.strip("[] ")

    def _insert(self, section: Section, line: str) -> None:
        """At the section's end, but above the blank lines and the comment that lead up to the next."""
        start = 0 if section == TOP else self.outline.sections.index(section) + 1
        end = next((number for number in self.outline.headers if number >= start), None)
        if end is None:
            self.append(line)
            return
        while end > start and is_comment(self.lines[end - 1]):
            end -= 1
        while end > start and not self.lines[end - 1].strip():
            end -= 1
        self._whole.insert(end, line + self._ending)

    def _continuation(self, number: int) -> range:
        is_unit, end = self.outline.sections[number].name in _UNIT_SECTIONS, number + 1
        goes_on = self.lines[number].endswith("\\") and not is_comment(self.lines[number])
        # Outside a unit, the backslash may be part of the value.
        while goes_on and end < len(self.lines) and (is_unit or self.lines[end][:1].isspace()):
            # systemd reads on past a comment.
            goes_on = is_unit if is_comment(self.lines[end]) else self.lines[end].endswith("\\")
            end += 1
        return range(number + 1, end)

    def _error(self, what: str, hint: str) -> AgentError:
        return AgentError("step_failed", f"{self._path} {what}", hint)
