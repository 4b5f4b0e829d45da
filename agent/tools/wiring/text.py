"""Text that a template's functions have put together, with the place in the file of each piece."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable, Sequence
from typing import Callable, NamedTuple

from agent.config.problems import Position
from agent.tools.wiring.symbols import shown

# This matches from the start of a value to the | of a literal block, past any tag or anchor.
_LITERAL_BLOCK = re.compile(r"(?:[!&]\S+\s+)*\|")
_LINES_OF_A_HEADER = 3
# A tag, a quote or an escaped line break may come before a line of text.
_MOST_CHARACTERS_BEFORE = 16


class Piece(NamedTuple):
    text: str
    position: Position
    is_verbatim: bool = False  # The file has the same characters there, so columns can be counted.
    before_base64: Text | None = None  # This is the argument, if the piece stands for the result of Fn::Base64.

    def position_at(self, offset: int) -> Position:
        if not self.is_verbatim:
            return self.position
        return self.position._replace(column=self.position.column + offset)

    def cut(self, start: int, end: int) -> Piece:
        return self._replace(text=self.text[start:end], position=self.position_at(start))


class Text:
    def __init__(self, pieces: Iterable[Piece]) -> None:
        self.pieces = list(pieces)
        self.string = "".join(piece.text for piece in self.pieces)

    @property
    def data(self) -> bytes:
        return self.string.encode("utf-8", "surrogateescape")

    def with_placeholders(self) -> Text:
        pieces = []
        for piece in self.pieces:
            plain = piece.before_base64.with_placeholders() if piece.before_base64 else None
            pieces.append(piece._replace(text=shown(piece.text), before_base64=plain))
        return Text(pieces)

    def with_files_encoded(self) -> Text:
        """Carry out each Fn::Base64 that holds a file, as the CDK's MIME parts do. A flag's value stays a symbol."""
        pieces = []
        is_line_start = True
        for piece in self.pieces:
            plain = piece.before_base64
            if plain and (is_line_start or "\n" in plain.string):
                piece = piece._replace(text=base64.b64encode(plain.data).decode())
            if piece.text:
                is_line_start = piece.text.endswith("\n")
            pieces.append(piece)
        return Text(pieces)

    def replaced(self, pattern: re.Pattern[str], replacement: Callable[[str, Position], list[Piece]]) -> Text:
        """`replacement` is given each match's one group, and its position. A match may span pieces."""
        pieces: list[Piece] = []
        end = 0
        for match in pattern.finditer(self.string):
            pieces += self._between(end, match.start())
            pieces += replacement(match[1], self.position_at(match.start()))
            end = match.end()
        if not end:
            return self
        return Text([*pieces, *self._between(end, len(self.string))])

    def position_at(self, offset: int) -> Position:
        for piece in self.pieces:
            if offset < len(piece.text):
                return piece.position_at(offset)
            offset -= len(piece.text)
        return self.pieces[-1].position

    def offset_of(self, line: int, column: int) -> int:
        earlier_lines = self.string.split("\n")[: max(line - 1, 0)]
        return sum(len(earlier) + 1 for earlier in earlier_lines) + column - 1

    def _between(self, start: int, end: int) -> Iterable[Piece]:
        for piece in self.pieces:
            if start < len(piece.text) and end > 0:
                yield piece.cut(max(start, 0), end)
            start -= len(piece.text)
            end -= len(piece.text)


def text_of_scalar(scalar: str, position: Position, file_lines: Sequence[str]) -> Text:
    lines = re.findall(r"[^\n]*\n|[^\n]+", scalar) or [""]
    index = position.line - 1
    opening = "\n".join(file_lines[index : index + _LINES_OF_A_HEADER])
    header = _LITERAL_BLOCK.match(opening, position.column - 1)
    if header:
        first_line = position.line + header[0].count("\n") + 1
        return Text(_pieces_of_block(lines, position._replace(line=first_line), file_lines))
    return Text(_pieces_on_one_line(lines, position, opening.partition("\n")[0]))


def _pieces_of_block(lines: list[str], start: Position, file_lines: Sequence[str]) -> Iterable[Piece]:
    for number, line in enumerate(lines, start.line):
        in_file = "".join(file_lines[number - 1 : number])
        indent = max(len(in_file) - len(line.rstrip("\n")), 0)
        yield Piece(line, Position(start.file, number, indent + 1), is_verbatim=True)


def _pieces_on_one_line(lines: list[str], start: Position, in_file: str) -> Iterable[Piece]:
    """A line that escapes or folding have changed is placed at the start of the whole value."""
    cursor = start.column - 1
    for line in lines:
        wanted = line.rstrip("\n")
        found = in_file.find(wanted, cursor, cursor + len(wanted) + _MOST_CHARACTERS_BEFORE)
        if found < 0:
            yield Piece(line, start)
            continue
        yield Piece(line, start._replace(column=found + 1), is_verbatim=True)
        cursor = found + len(wanted)
