"""Checks the userdata that a template holds, with the template's own positions.

A value that only a deployment knows has two stand-ins. A symbol is one plain word, and a placeholder reads ${Name}.
"""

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
_POSITION_IN_MESSAGE = re.compile(rf"({NAME}(?:\[[^]]*\])?):(\d+):(\d+)")
_COMMENT_LINE = re.compile(r"(?m)^[ \t]*#(?!!).*")
# This is a MIME part that a parameter gives in base64.
_UNKNOWN_PART = re.compile(rf"(?i)content-transfer-encoding: *base64.*\n(?:.*\S.*\n)*\s*{SYMBOL.pattern}")


class TemplateUserdata:
    def __init__(self, value: Value, parse: Parse) -> None:
        self.position = value.position
        self._parse = parse
        self._written = _decoded(value)
        # Here the symbols are kept, so that a flag's value can be compared with the rest of the template.
        self._with_symbols = _Rendering(self._written, self.position, parse)
        self.preflight = self._with_symbols.preflight

    @property
    def is_unknown(self) -> bool:
        """Its first line says what kind of userdata it is."""
        text = self._with_symbols.text.string
        return bool(SYMBOL.match(text.lstrip()) or _UNKNOWN_PART.search(text))

    def mentions(self, *words: str) -> bool:
        """A line that is commented out does not count."""
        texts = [self._written.string, *(part.text for part in self.preflight.parts)]
        live_text = _COMMENT_LINE.sub("", "\n".join(texts))
        return any(word in live_text for word in words)

    def check(self, given_vars: list[str], findings: Findings) -> None:
        # These checks pass over a placeholder, but would take a symbol for a real value.
        rendering = _Rendering(self._written.with_placeholders(), self.position, self._parse)
        preflight = rendering.preflight
        is_for_cloud_init = bool(preflight.programs) or any(part.type == CLOUD_CONFIG for part in preflight.parts)
        if is_for_cloud_init:
            findings.has_checked = True

        def in_template(match: re.Match[str]) -> str:
            return str(rendering.in_template(Position(match[1], int(match[2]), int(match[3]))))

        # A placeholder's own punctuation can be taken for a fault. A real one is there beside a symbol too.
        faulty_lines = {problem.position.line for problem in self.preflight.problems(given_vars)}
        for problem in preflight.problems(given_vars):
            is_about_placeholder = problem.warning and '"${' in problem.message
            if is_about_placeholder or problem.position.line not in faulty_lines:
                continue
            message = _POSITION_IN_MESSAGE.sub(in_template, problem.message)
            position = rendering.in_template(problem.position)
            findings.error(position, topic=message, message=message, is_sure=not problem.warning)

    def position_of(self, call: Call, flag: str = "") -> Position:
        """Return where the call has that flag, or else where it begins."""
        is_given = any(argument.startswith(flag) for argument in call.arguments)
        return self._with_symbols.in_template(call.position, flag if is_given else "")


class _Rendering:
    """The userdata as cloud-init would get it, with one kind of stand-in for what is not known."""

    def __init__(self, written: Text, position: Position, parse: Parse) -> None:
        self.text = written.with_files_encoded()
        self.preflight = Preflight(Userdata(NAME, self.text.data, split_userdata(self.text.data)), parse)
        self._position = position

    def in_template(self, position: Position, following: str = "") -> Position:
        """Return the template's position for one in the userdata, or for the first such text from there on."""
        text = self._text_of(position.file)
        if not text:
            return self._position
        start = text.offset_of(position.line, position.column)
        return text.position_at(max(start, text.string.find(following, start)))

    def _text_of(self, file: str) -> Text | None:
        """A MIME part that has an encoding of its own is a file of its own."""
        if file == NAME:
            return self.text
        data = [part.data for part in self.preflight.parts if file == f"{NAME}[{part.name}]"]
        for piece in self.text.pieces:
            if piece.before_base64 and piece.before_base64.data in data:
                return piece.before_base64
        return None


def _decoded(value: Value) -> Text:
    pieces = [piece for piece in value.text.pieces if piece.text]
    if not pieces:
        return value.text
    if len(pieces) == 1 and pieces[0].before_base64:
        return pieces[0].before_base64

    data = b"" if value.is_unknown else gunzip(decode_base64(value.text.data))
    if not data:
        return value.unknown().text
    return Text([Piece(data.decode("utf-8", "surrogateescape"), value.position)])
