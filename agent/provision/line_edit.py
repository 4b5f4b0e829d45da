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
    "acceptenv",
    "allowgroups",
    "allowusers",
    "denygroups",
    "denyusers",
    "hostcertificate",
    "hostkey",
    "include",
    "listenaddress",
    "match",
    "port",
    "subsystem",
)


def with_line(text: str, line: str, match: re.Pattern[str] | None, section: str | None, path: PurePath) -> str:
    """Leave one copy of the line only, because sshd obeys the first of several and a shell the last."""
    if "\0" in text:
        raise AgentError("step_failed", f"{path} is not plain text: it holds NUL bytes", "if it is UTF-16, convert it")
    if "\r" in text and "\n" not in text:
        raise AgentError("step_failed", f"{path} ends its lines with CR alone", "convert them to LF first")

    mark = _BYTE_ORDER_MARK if text.startswith(_BYTE_ORDER_MARK) else ""
    file = _Text(text.removeprefix(mark), path)
    matched = file.lines_matching(match)
    hits = [number for number, old in enumerate(file.lines) if old == line or number in matched]

    if section is not None:
        file.set_in_named(section, line, hits)
    elif file.outline.style == "ssh" and _is_global_ssh_line(line, path):
        file.set_global_ssh_line(line, hits, matched)
    elif hits:
        file.set_at_first_hit(line, hits)
    elif file.outline.style == "flat":
        file.set_in(TOP, line, [])
    else:
        file.append(line)
    return mark + file.text()


def _is_global_ssh_line(line: str, path: PurePath) -> bool:
    """An indented line is meant for a block, and a header begins one. Any other line is for everyone."""
    return not line[0].isspace() and not is_ssh_header(line, path)


def section_by_chance(text: str, line: str, match: re.Pattern[str], path: PurePath) -> str:
    """Name the section that the line will join only because it is the last, as nothing matches. Empty means none."""
    before = _Text(text.removeprefix(_BYTE_ORDER_MARK), path)
    if line in before.lines or before.lines_matching(match):
        return ""

    after = outline([*before.lines, line], path)
    had_a_choice = len(set(after.sections) - {TOP}) > 1
    begins_section = len(before.lines) in after.headers
    if after.style == "ssh" or begins_section or not had_a_choice:
        return ""
    return after.sections[-1].name


class _Text:
    """A text that takes one change only, as its outline is not kept up to date.

    Lines go by their numbers. The `hits` are those of the lines that the new line is to replace.
    """

    def __init__(self, text: str, path: PurePath) -> None:
        self._path = path
        self._ending = "\r\n" if "\r\n" in text else "\n"
        # These keep their endings, and take the change. A dropped line becomes "", so that the numbers hold.
        self._raw_lines = re.findall(r"[^\n]*\n|[^\n]+", text)
        self.lines = [line.removesuffix("\n").removesuffix("\r") for line in self._raw_lines]
        self.outline: Outline = outline(self.lines, path)

    def text(self) -> str:
        return "".join(self._raw_lines)

    def lines_matching(self, match: re.Pattern[str] | None) -> set[int]:
        if match is None:
            return set()
        return {number for number, line in enumerate(self.lines) if match.search(line)}

    def append(self, *lines: str) -> None:
        if self._raw_lines and not self._raw_lines[-1].endswith("\n"):
            self._raw_lines[-1] += self._ending
        self._raw_lines += [line + self._ending for line in lines]

    def set_global_ssh_line(self, line: str, hits: list[int], matched: set[int]) -> None:
        """The line is for everyone, so a block that happens to hold it counts only if the pattern matched there."""
        hits = [number for number in hits if self.outline.sections[number] == TOP or number in matched]
        if hits:
            self.set_in(self.outline.sections[hits[0]], line, hits)
        else:
            self._refuse_empty_last_block()
            self.set_in(TOP, line, [])

    def set_at_first_hit(self, line: str, hits: list[int]) -> None:
        first = hits[0]
        if is_comment(self.lines[first]):
            # A comment's indent does not tell its section. That of the line which takes its place does.
            lines = list(self.lines)
            lines[first] = line
            after = outline(lines, self._path)
            if after.style == "nested":
                self.outline = after
        self.set_in(self.outline.sections[first], line, hits)

    def set_in(self, section: Section, line: str, hits: list[int]) -> None:
        hits = [number for number in hits if self.outline.sections[number] == section]
        rival = self._sshd_rival(section, line, hits)
        if rival is not None:
            for number in hits:
                self._raw_lines[number] = ""
            self._raw_lines.insert(rival, line + self._ending)
        elif hits:
            self._replace(line, hits)
        else:
            self._insert(section, line)

    def set_in_named(self, name: str, line: str, hits: list[int]) -> None:
        header, name = self._header(name.strip())
        if self._begins_section_after(header, line):
            raise self._error(f'cannot hold "{line}" within a section, as it begins one', "leave out section")

        named = {TOP}
        if name:
            named = {section for section in self.outline.sections if section.name == name}
        if len(named) > 1:
            raise self._error(f"has {len(named)} sections {header}", "leave out section, and let match pick one")

        if named:
            hits = [number for number in hits if number not in self.outline.headers]
            self.set_in(named.pop(), line, hits)
        else:
            self._add_section(header, name, line)

    def _begins_section_after(self, header: str, line: str) -> bool:
        if not outline([line], self._path).headers:
            return False
        return outline([header, line], self._path).headers[-1] == 1

    def _add_section(self, header: str, name: str, line: str) -> None:
        for other in self.outline.sections:
            if other.name.lower() == name.lower():
                raise self._error(f'has no section "{name}"', f'did you mean "{other.name}"?')

        # A header that is not read back by this name would be added again by each run.
        name_read_back = outline([header], self._path).sections[0].name
        if name_read_back != name:
            raise self._error(f'cannot have a section "{name}"', "check the name, or leave out section")

        if self.lines and self.lines[-1].strip():
            self.append("")
        self.append(header, line)

    def _refuse_empty_last_block(self) -> None:
        """An earlier edit has just begun the block. A line meant for it must not go above it, and bind everyone."""
        last = max(number for number, line in enumerate(self.lines) if line.strip() and not is_comment(line))
        name = self.outline.sections[last].name
        is_for_everyone = name in ("", "Host *")
        if last in self.outline.headers and not is_for_everyone:
            hint = f'add section: "{name}" if the line belongs in it, or section: "" if it is for everyone'
            raise self._error(f'ends with the empty block "{name}"', hint)

    def _sshd_rival(self, section: Section, line: str, hits: list[int]) -> int | None:
        """Find the first line that sshd would obey instead: one with the same keyword, or an Include."""
        keyword = ssh_keyword(line)
        if not keyword or keyword in _SSHD_LISTS:
            return None
        if not is_sshd_config(self.lines, self._path):
            return None

        end = hits[0] if hits else len(self.lines)
        for number in range(end):
            may_set_keyword = ssh_keyword(self.lines[number]) in (keyword, "include")
            if may_set_keyword and self.outline.sections[number] == section:
                return number
        return None

    def _header(self, name: str) -> tuple[str, str]:
        """Return a section's first line as it would be written, and its name as the outline has it."""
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

        header = name if name.startswith("[") else f"[{name}]"
        return header, name.strip("[] ")

    def _replace(self, line: str, hits: list[int]) -> None:
        """The first hit becomes the line, and the others are dropped."""
        first = hits[0]
        ending = self._raw_lines[first].removeprefix(self.lines[first])
        for number in hits:
            self._raw_lines[number] = ""
            if not line.endswith("\\"):
                # What a replaced line went on with would be read as a line of its own.
                for continued in self._continuation(number):
                    self._raw_lines[continued] = ""
        self._raw_lines[first] = line + ending

    def _insert(self, section: Section, line: str) -> None:
        """Put the line at the section's end, but above the blank lines and the comment that lead up to the next."""
        start = 0 if section == TOP else self.outline.sections.index(section) + 1
        later_headers = [number for number in self.outline.headers if number >= start]
        if not later_headers:
            self.append(line)
            return

        end = later_headers[0]
        while end > start and is_comment(self.lines[end - 1]):
            end -= 1
        while end > start and not self.lines[end - 1].strip():
            end -= 1
        self._raw_lines.insert(end, line + self._ending)

    def _continuation(self, number: int) -> range:
        """Find the lines that go on with this one, after its backslash."""
        is_unit = self.outline.sections[number].name in _UNIT_SECTIONS
        goes_on = self.lines[number].endswith("\\") and not is_comment(self.lines[number])
        end = number + 1
        while goes_on and end < len(self.lines):
            following = self.lines[end]
            # Outside a unit, the backslash may be part of the value, so only an indented line goes on with it.
            if not is_unit and not following[:1].isspace():
                break
            # systemd reads on past a comment.
            goes_on = is_unit if is_comment(following) else following.endswith("\\")
            end += 1
        return range(number + 1, end)

    def _error(self, problem: str, hint: str) -> AgentError:
        return AgentError("step_failed", f"{self._path} {problem}", hint)
