"""Checks the userdata that a template holds, with the template's own positions."""

from __future__ import annotations

import re

from agent.config.problems import Position
from agent.tools.preflight.calls import Call, Parse
from agent.tools.preflight.checks import Preflight
from agent.tools.preflight.forms import Userdata
from agent.tools.wiring.findings import Findings
from agent.tools.wiring.symbols import SYMBOL
from agent.tools.wiring.text import Piece, Text
from agent.tools.wiring.values import Value
from agent.userdata.parts import CLOUD_CONFIG, gunzip, split_userdata
from agent.userdata.unrun import decode_base64

# The checks of userdata take it for a file of this name. Their positions are then turned into the template's.
NAME = "UserData"
_POSITION_IN_MESSAGE = re.compile(rf"{NAME}:(\d+):(\d+)")


class TemplateUserdata:
    def __init__(self, value: Value, parse: Parse) -> None:
        self.position = value.position
        self._text = _decoded(value)
        self._parse = parse
        # Here the symbols are kept, so that a flag's value can be compared with the rest of the template.
        self.preflight = _preflight(self._text, parse)

    @property
    def is_unknown(self) -> bool:
        """Its first line says what kind of userdata it is."""
        return bool(SYMBOL.match(self._text.string.lstrip()))

    def mentions(self, *words: str) -> bool:
        return any(word in self._text.string for word in words)

    def check(self, given_vars: list[str], findings: Findings) -> None:
        # These checks pass over a placeholder, but would take a symbol for a real value.
        text = self._text.with_placeholders()
        preflight = _preflight(text, self._parse)
        is_for_cloud_init = bool(preflight.programs) or any(part.type == CLOUD_CONFIG for part in preflight.parts)
        if is_for_cloud_init:
            findings.has_checked = True

        def in_template(match: re.Match[str]) -> str:
            return str(self._position_in(text, Position(NAME, int(match[1]), int(match[2]))))

        # A placeholder's own punctuation can be taken for a fault. A real one is there beside a symbol too.
        faulty_lines = {problem.position.line for problem in self.preflight.problems(given_vars)}
        for problem in preflight.problems(given_vars):
            if problem.position.line not in faulty_lines:
                continue
            message = _POSITION_IN_MESSAGE.sub(in_template, problem.message)
            findings.error(self._position_in(text, problem.position), message, message, is_sure=not problem.warning)

    def position_of(self, call: Call, flag: str = "") -> Position:
        """Return where the call has that flag, or else where it begins."""
        if call.position.file != NAME or not flag:
            return self._position_in(self._text, call.position)
        start = self._text.offset_of(call.position.line, call.position.column)
        found = self._text.string.find(flag, start)
        is_given = any(argument.startswith(flag) for argument in call.arguments)
        return self._text.position_at(found if is_given and found >= 0 else start)

    def _position_in(self, text: Text, position: Position) -> Position:
        if position.file != NAME:
            # It is in a MIME part that has an encoding of its own.
            return self.position
        return text.position_at(text.offset_of(position.line, position.column))


def _decoded(value: Value) -> Text:
    if value.before_base64:
        return value.before_base64.text
    if value.is_absent:
        return value.text

    data = b"" if value.is_unknown else gunzip(decode_base64(value.string.encode()))
    if not data:
        return value.unknown().text if value.string else value.text
    return Text([Piece(data.decode("utf-8", "surrogateescape"), value.position)])


def _preflight(text: Text, parse: Parse) -> Preflight:
    data = text.string.encode("utf-8", "surrogateescape")
    return Preflight(Userdata(NAME, data, split_userdata(data)), parse)
