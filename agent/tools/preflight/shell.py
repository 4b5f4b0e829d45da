"""Finds the commands in shell text. It is no judge of syntax, and takes any text."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass

from agent.tools.preflight.placeholders import PLACEHOLDER, UNKNOWN, with_unknowns

_SPACE = re.compile(r"(?:[ \t\r]|\\\n)+|#[^\n]*")
_ARITHMETIC = re.compile(r"\(\([^\n]{0,500}?\)\)")
_EMPTY_BRACKETS = re.compile(r"\([ \t]*\)")
_REDIRECTION = re.compile(r"\d{0,2}(<<<|<<-?|&>>?|[<>]&|>>|>\||<>|[<>](?![(%]))[ \t]*")
_OPERATOR = re.compile(r"&&|\|\||\|&?|;;?&?|[&()\n]")
_WORD_END = re.compile(r"[ \t\r\n;&|()<>]|\Z")
_SUBSTITUTION = re.compile(r"[$<>]\((?!\()")
_EXPANSION = re.compile(
    rf"\$?(?:{PLACEHOLDER.pattern})|\${_ARITHMETIC.pattern}|\$\w+|\$[-?$!#@*]|`(?:[^`\\]|\\[\s\S])*`"
)
_ARRAY_OR_ESCAPES = re.compile(r"=\([^()]*\)|\$'(?:[^'\\]|\\[\s\S])*'")
_SINGLE_QUOTED = re.compile(r"'([^']*)'?")
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*\+?=")

_TESTS = ("if", "elif", "while", "until")
_OPENERS = ("if", "while", "until", "for", "select", "case", "{")
_CLOSERS = ("fi", "done", "esac", "}")
_KEYWORDS = (*_OPENERS, *_CLOSERS, "elif", "then", "else", "do", "!", "function")


@dataclass
class Command:
    words: list[str]  # Without their quotes. UNKNOWN stands for each variable and placeholder.
    start: int
    end: int
    statement: int  # Commands that are joined by a pipe, && or || share this number.
    follows: str  # The operator that joins it to the command before.
    is_nested: bool  # In a branch, a loop or a function, so it may never run.
    is_tested: bool  # An `if` or a || deals with its failure.
    is_background: bool = False


@dataclass
class _Block:
    opener: str
    is_nested: bool
    first_command: int  # Of the statement that is being read.
    is_tested: bool = False
    has_fallback: bool = False


def commands_in(text: str) -> list[Command]:
    scanner = _Scanner(text)
    # Brackets that deep are data, such as an archive at the end of a script.
    with contextlib.suppress(RecursionError):
        scanner.read_commands("")
    return sorted(scanner.commands, key=lambda command: command.start)


class _Scanner:
    def __init__(self, text: str) -> None:
        self.commands: list[Command] = []
        self._text = text
        self._at = 0
        self._blocks: list[_Block] = []
        self._statement = 0
        self._follows = ""
        self._is_function_body_next = False
        self._here_document_ends: list[str] = []

    def read_commands(self, opener: str) -> None:
        """Up to the end of the text, or of the substitution that has just been opened."""
        self._open(opener)
        depth = len(self._blocks)
        command = None
        while self._at < len(self._text) and len(self._blocks) >= depth:
            if self._take(_SPACE) or self._take(_ARITHMETIC):
                continue
            if self._take(_EMPTY_BRACKETS):
                self._begin_function(command)
                command = None
            elif redirection := self._take(_REDIRECTION):
                target = self._read_word()
                if redirection[1] in ("<<", "<<-"):
                    self._here_document_ends.append(target)
            elif operator := self._take(_OPERATOR):
                self._apply_operator(operator[0], ends_command=command is not None)
                command = None
            else:
                command = self._add_word(command)

    def _add_word(self, command: Command | None) -> Command | None:
        start = self._at
        word = self._read_word()
        if self._at == start:
            self._at += 1
            return command
        if command is None and word in _KEYWORDS:
            self._apply_keyword(word)
            return None
        if command is None:
            command = self._begin_command(start)
        command.words.append(word)
        command.end = self._at
        if word == "{" and self._is_function_body_next:
            self._begin_function(command)
            self._open(word)
            return None
        return command

    def _begin_command(self, start: int) -> Command:
        is_tested = any(block.is_tested or block.has_fallback for block in self._blocks)
        command = Command([], start, start, self._statement, self._follows, self._blocks[-1].is_nested, is_tested)
        self.commands.append(command)
        return command

    def _begin_function(self, name: Command | None) -> None:
        self._is_function_body_next = True
        if name:
            name.words.clear()

    def _apply_keyword(self, keyword: str) -> None:
        if keyword in _OPENERS:
            self._open(keyword)
        elif keyword in _CLOSERS and self._blocks[-1].opener in _OPENERS:
            self._blocks.pop()
        elif keyword == "function":
            self._is_function_body_next = True
        if keyword in (*_TESTS, "for", "select", "case"):
            self._blocks[-1].is_tested = True
        elif keyword in ("then", "do"):
            self._blocks[-1].is_tested = False

    def _apply_operator(self, operator: str, *, ends_command: bool) -> None:
        block = self._blocks[-1]
        if operator == "\n":
            self._skip_here_documents()
        if operator == "(":
            self._open(operator)
        elif operator == ")":
            # In a `case` it only ends a pattern.
            if block.opener in ("(", "$("):
                self._blocks.pop()
        elif operator in ("&&", "||", "|", "|&"):
            self._follows = operator
            if operator == "||":
                self._add_fallback(block)
        elif operator != "\n" or ends_command or not self._awaits_command():
            self._end_statement(block, is_background=operator == "&")

    def _awaits_command(self) -> bool:
        line_start = self._text.rfind("\n", 0, self._at - 1) + 1
        return bool(self._follows) and self._follows in self._text[line_start : self._at]

    def _add_fallback(self, block: _Block) -> None:
        block.has_fallback = True
        for command in self.commands[block.first_command :]:
            command.is_tested = True

    def _end_statement(self, block: _Block, *, is_background: bool) -> None:
        if is_background:
            for command in self.commands[block.first_command :]:
                command.is_background = True
        block.first_command = len(self.commands)
        block.has_fallback = False
        self._follows = ""
        self._statement += 1

    def _open(self, opener: str) -> None:
        is_plain_group = opener in ("", "{", "(", "$(")
        may_be_skipped = self._follows in ("&&", "||") or self._is_function_body_next
        is_nested = not is_plain_group or may_be_skipped or any(block.is_nested for block in self._blocks[-1:])
        self._blocks.append(_Block(opener, is_nested, len(self.commands)))
        self._is_function_body_next = False

    def _skip_here_documents(self) -> None:
        for end in self._here_document_ends:
            found = re.compile(rf"(?m)^\t*{re.escape(end)}\r?$").search(self._text, self._at)
            self._at = found.end() if found else len(self._text)
        self._here_document_ends = []

    def _read_word(self) -> str:
        pieces = []
        while True:
            if self._take_unknown():
                pieces.append(UNKNOWN)
            elif array := self._take(_ARRAY_OR_ESCAPES):
                pieces.append("=" if array[0].startswith("=") else UNKNOWN)
            elif _WORD_END.match(self._text, self._at):
                return with_unknowns("".join(pieces))
            elif quoted := self._take(_SINGLE_QUOTED):
                pieces.append(quoted[1])
            elif self._text[self._at] == '"':
                pieces.append(self._read_double_quoted())
            else:
                pieces.append(self._read_character())

    def _read_double_quoted(self) -> str:
        pieces = []
        self._at += 1
        while self._at < len(self._text) and self._text[self._at] != '"':
            is_expansion = self._text[self._at] in "$`{" and self._take_unknown()
            pieces.append(UNKNOWN if is_expansion else self._read_character())
        self._at = min(self._at + 1, len(self._text))
        return "".join(pieces)

    def _read_character(self) -> str:
        is_escape = self._text[self._at] == "\\" and self._at + 1 < len(self._text)
        self._at += 2 if is_escape else 1
        character = self._text[self._at - 1]
        return "" if is_escape and character == "\n" else character

    def _take_unknown(self) -> bool:
        if self._take(_SUBSTITUTION):
            follows = self._follows
            self.read_commands("$(")
            self._follows = follows
            return True
        return bool(self._take(_EXPANSION))

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self._text, self._at)
        if found:
            self._at = found.end()
        return found
