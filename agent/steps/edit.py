from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent.host import files
from agent.host.accounts import find_owner
from agent.steps.action import Action, Context, failure
from agent.steps.options import DATA, LINE, MODE, OWNER, PATH, Invalid, ValueType, mapping_of, option


def _pattern(value: Any) -> re.Pattern[str]:
    try:
        return re.compile(LINE.convert(value))
    except re.error as error:
        raise Invalid(f"is not a regular expression: {error}") from None


@dataclass(frozen=True)
class Edit(Action):
    """Sets one line of a file, or merges into a JSON file. A missing file is made; writing is as for `file`."""

    local = True
    takes_turns = "edit"

    edit: str = option(PATH, "The file.")
    line: str | None = option(LINE, "The literal line that it must hold, once. Appended if nothing matches.", None)
    match: re.Pattern[str] | None = option(
        ValueType("regular expression", _pattern, {"type": "string"}),
        "Lines to replace: the first becomes `line`, and the rest are dropped.",
        None,
    )
    merge: Mapping[str, Any] | None = option(
        mapping_of(DATA), "Merged deeply into the file's JSON object. Lists are replaced.", None
    )
    owner: str | None = option(OWNER, "As for `file`.", None)
    mode: int | None = option(MODE, "As for `file`.", None)

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        if ("line" in given) == ("merge" in given):
            yield "edit", "needs either line or merge"
        elif "match" in given and "line" not in given:
            yield "match", "goes with line, not with merge"

    def apply(self, context: Context) -> bool:
        path = files.resolve(Path(self.edit))
        # Bytes that are not UTF-8 pass through untouched.
        old = path.read_bytes().decode("utf-8", "surrogateescape") if files.regular_file(path) else ""
        new = self._merged(old) if self.line is None else with_line(old, self.line, self.match)
        new_mode = 0o600 if context.secret_options & {"line", "merge"} else 0o644
        return files.write(path, new.encode("utf-8", "surrogateescape"), find_owner(self.owner), self.mode, new_mode)

    def _merged(self, text: str) -> str:
        try:
            old = json.loads(text.removeprefix("\ufeff")) if text.strip() else {}
        except ValueError as error:
            raise failure(f"{self.edit} is not JSON: {error}", "mend it, or replace it with a file step") from None
        if not isinstance(old, dict):
            raise failure(f"{self.edit} does not hold a JSON object", "replace it with a file step")
        new = merged(old, self.merge)
        # Compared as JSON, since to Python 1 and true are equal.
        same = text.strip() and json.dumps(new) == json.dumps(old)
        return text if same else json.dumps(new, indent=2, ensure_ascii=False) + "\n"


def with_line(text: str, line: str, match: re.Pattern[str] | None) -> str:
    """One copy only, because sshd obeys the first of several and a shell the last."""
    ending = "\r\n" if "\r\n" in text else "\n"
    kept, placed = [], False
    for old in re.findall(r"[^\n]*\n|[^\n]+", text):
        bare = old.removesuffix("\n").removesuffix("\r")
        if bare != line and not (match and match.search(bare)):
            kept.append(old)
        elif not placed:
            kept.append(line + old[len(bare) :])
            placed = True
    if not placed:
        kept += [ending if text and not text.endswith("\n") else "", line, ending]
    return "".join(kept)


def merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return {**old, **{key: merged(old.get(key), value) for key, value in new.items()}}
