from __future__ import annotations

import contextlib
import json
import re
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent.host import files
from agent.host.accounts import find_owner
from agent.provision.json_edit import NotAnObject, with_merged
from agent.provision.line_edit import section_by_chance, with_line
from agent.steps.action import Action, Context, failure
from agent.steps.options import DATA, LINE, MODE, OWNER, PATH, TEXT, Invalid, ValueType, mapping_of, one_of, option


def _pattern(value: Any) -> re.Pattern[str]:
    try:
        return re.compile(LINE.convert(value))
    except re.error as error:
        raise Invalid(f"is not a regular expression: {error}") from None


def _section(value: Any) -> str:
    if isinstance(value, list):
        raise Invalid("must be a name, without the brackets")
    return str(LINE.convert(value)) if TEXT.convert(value) else ""


def _adds_secret(context: Context) -> bool:
    return bool(context.secret_options & {"line", "section", "merge"})


def _refuse_public_file(path: Path) -> None:
    """Closing the file could break whatever reads the rest of it, as with /etc/hosts. So its owner must choose."""
    found = files.regular_file(path)
    if found and found.st_mode & stat.S_IROTH:
        mode = stat.S_IMODE(found.st_mode)
        raise failure(
            f"it would put a secret in {path}, which every user can read",
            f'close the file with mode: "0640" and an owner; or keep it open with mode: "{mode:04o}"',
        )


@dataclass(frozen=True)
class Edit(Action):
    """Sets one line of a file, or merges into a JSON or YAML file. A missing file is made; writing is as for `file`.

    See [Files and edits](files.md).
    """

    local = True
    takes_turns = "edit"

    edit: str = option(PATH, "The file.")
    line: str | None = option(LINE, "The literal line that it must hold, once. Added if nothing matches.", None)
    match: re.Pattern[str] | None = option(
        ValueType("regular expression", _pattern, {"type": "string"}),
        "Lines to replace: the first becomes `line`, and the rest in its section are dropped.",
        None,
    )
    section: str | None = option(
        ValueType("text", _section, TEXT.schema),
        "Where the line belongs: an INI section's name, an ssh block's first line, or `\"\"` for above them all. "
        "A missing one is added.",
        None,
    )
    merge: Mapping[str, Any] | None = option(
        mapping_of(DATA), "Merged deeply into the file's object or mapping. Lists are replaced.", None
    )
    format: str = option(one_of("json", "yaml"), "For `merge`. By default `yaml` for .yaml and .yml, else `json`.", "")
    owner: str | None = option(OWNER, "As for `file`.", None)
    mode: int | None = option(
        MODE, "As for `file`. It is needed to put a secret in a file that everyone can read.", None
    )

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        if ("line" in given) == ("merge" in given):
            yield "edit", "needs either line or merge"
        elif "merge" in given:
            yield from ((key, "goes with line, not with merge") for key in ("match", "section") if key in given)
        elif "format" in given:
            yield "format", "goes with merge"

    def apply(self, context: Context) -> bool:
        path = files.resolve(Path(self.edit))
        is_secret = _adds_secret(context)
        if is_secret and self.mode is None:
            _refuse_public_file(path)
        # Bytes that are not UTF-8 pass through untouched.
        old = path.read_bytes().decode("utf-8", "surrogateescape") if files.regular_file(path) else ""
        new = self._merged(old) if self.line is None else with_line(old, self.line, self.match, self.section, path)
        self._warn_of_chance(context, old, path)
        data = new.encode("utf-8", "surrogateescape")
        return files.write(path, data, find_owner(self.owner), self.mode, is_secret=is_secret)

    def rehearse(self, context: Context) -> None:
        if self.mode is None and _adds_secret(context):
            context.output(b"it adds a secret and has no mode: it fails if everyone can read the file\n")

    def _warn_of_chance(self, context: Context, text: str, path: Path) -> None:
        if self.line is None or self.match is None or self.section is not None:
            return
        if last := section_by_chance(text, self.line, self.match, path):
            context.warn(f'nothing in {path} matches, so the line went to its last section, "{last}"')

    def _merged(self, text: str) -> str:
        if self.format == "yaml" or (not self.format and self.edit.endswith((".yaml", ".yml"))):
            return self._merged_yaml(text)
        try:
            json.dumps(self.merge, allow_nan=False)
        except ValueError:
            raise failure("merge holds an infinity or a NaN, which JSON cannot", "check its expressions") from None
        try:
            return with_merged(text, self.merge or {})
        except NotAnObject:
            raise failure(f"{self.edit} does not hold a JSON object", "replace it with a file step") from None
        except (ValueError, RecursionError) as error:
            raise failure(f"{self.edit} is not JSON: {error}", "mend it, or replace it with a file step") from None

    def _merged_yaml(self, text: str) -> str:
        from agent.provision import yaml_edit

        if not self.format:
            with contextlib.suppress(ValueError, RecursionError):  # a file of JSON stays so, whatever its name
                if json.loads(text.removeprefix("\ufeff")) is not None:
                    return with_merged(text, self.merge or {})
        try:
            return yaml_edit.with_merged(text, self.merge or {})
        except NotAnObject:
            raise failure(f"{self.edit} does not hold a YAML mapping", "replace it with a file step") from None
        except (ValueError, RecursionError) as error:
            raise failure(
                f"cannot merge into {self.edit}: {error}", "mend it, or replace it with a file step"
            ) from None
