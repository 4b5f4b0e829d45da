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
    words: list[str]  # They have lost their quotes. UNKNOWN stands for each variable and placeholder.
    start: int
    end: int
    statement: int  # Commands that are joined by a pipe, && or || share this number.
    follows: str  # This is the operator that joins it to the command before.
    is_nested: bool  # It is in a branch, a loop or a function, so it may never run.
    is_tested: bool  # An `if` or a || deals with its failure.
    is_background: bool = False


@dataclass
class _Block:
    opener: str
    is_nested: bool
    first_command: int  # This is the index of the first command of the statement that is being read.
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
        """Read up to the end of the text, or of the substitution that has just been opened."""
        self._open(opener)
        depth = len(self._blocks)
        command = None
        while self._at < len(self._text) and len(self._blocks) >= depth:
            command = self._read_token(command)

    def _read_token(self, command: Command | None) -> Command | None:
        """`command` is the one that is being read, if any. Return the one that is being read after this token."""
        ignored = self._take(_SPACE) or self._take(_ARITHMETIC)
        if ignored:
            return command

        brackets = self._take(_EMPTY_BRACKETS)
        if brackets:
            self._begin_function(command)
            return None

        redirection = self._take(_REDIRECTION)
        if redirection:
            target = self._read_word()
            if redirection[1] in ("<<", "<<-"):
                self._here_document_ends.append(target)
            return command

        operator = self._take(_OPERATOR)
        if operator:
            self._apply_operator(operator[0], ends_command=command is not None)
            return None
        return self._add_word(command)

    def _add_word(self, command: Command | None) -> Command | None:
        start = self._at
        word = self._read_word()
        if self._at == start:
            # No word can begin with this character, so it is passed over.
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
        else:
            # A line that ends in a pipe, && or || goes on at the next.
            is_continuation = operator == "\n" and not ends_command and self._awaits_command()
            if is_continuation:
                return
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
        is_in_nested_block = bool(self._blocks) and self._blocks[-1].is_nested
        is_nested = not is_plain_group or may_be_skipped or is_in_nested_block
        self._blocks.append(_Block(opener, is_nested, len(self.commands)))
        self._is_function_body_next = False

    def _skip_here_documents(self) -> None:
        for end in self._here_document_ends:
            match = re.compile(rf"(?m)^\t*{re.escape(end)}\r?$").search(self._text, self._at)
            self._at = match.end() if match else len(self._text)
        self._here_document_ends = []

    def _read_word(self) -> str:
        pieces: list[str] = []
        while True:
            piece = self._read_piece_of_word()
            if piece is None:
                return with_unknowns("".join(pieces))
            pieces.append(piece)

    def _read_piece_of_word(self) -> str | None:
        """Return None at the end of the word."""
        is_expansion = self._take_expansion()
        if is_expansion:
            return UNKNOWN

        array_or_escapes = self._take(_ARRAY_OR_ESCAPES)
        if array_or_escapes:
            is_array = array_or_escapes[0].startswith("=")
            return "=" if is_array else UNKNOWN

        if _WORD_END.match(self._text, self._at):
            return None
        quoted = self._take(_SINGLE_QUOTED)
        if quoted:
            return quoted[1]
        if self._text[self._at] == '"':
            return self._read_double_quoted()
        return self._read_character()

    def _read_double_quoted(self) -> str:
        pieces = []
        self._at += 1
        while self._at < len(self._text) and self._text[self._at] != '"':
            pieces.append(self._read_piece_in_double_quotes())
        self._at = min(self._at + 1, len(self._text))
        return "".join(pieces)

    def _read_piece_in_double_quotes(self) -> str:
        if self._text[self._at] in "$`{":
            is_expansion = self._take_expansion()
            if is_expansion:
                return UNKNOWN
        return self._read_character()

    def _read_character(self) -> str:
        is_escape = self._text[self._at] == "\\" and self._at + 1 < len(self._text)
        if is_escape:
            self._at += 1
        character = self._text[self._at]
        self._at += 1
        if is_escape and character == "\n":
            return ""
        return character

    def _take_expansion(self) -> bool:
        """Move past a variable, a placeholder or a substitution, and return whether there was one."""
        substitution = self._take(_SUBSTITUTION)
        if substitution:
            follows = self._follows
            self.read_commands("$(")
            self._follows = follows
            return True
        return bool(self._take(_EXPANSION))

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Move past the pattern, if the text has it here."""
        match = pattern.match(self._text, self._at)
        if match:
            self._at = match.end()
        return match
