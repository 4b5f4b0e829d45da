"""The `edit` step, which changes one line of a file or merges data into it."""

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

_BYTE_ORDER_MARK = "\ufeff"


def _parse_pattern(value: Any) -> re.Pattern[str]:
    try:
        return re.compile(LINE.convert(value))
    except re.error as error:
        raise Invalid(f"is not a regular expression: {error}") from None


def _parse_section(value: Any) -> str:
    if isinstance(value, list):
        raise Invalid("must be a name, without the brackets")
    if not TEXT.convert(value):
        return ""
    return str(LINE.convert(value))


def _adds_secret(context: Context) -> bool:
    return bool(context.secret_options & {"line", "section", "merge"})


def _refuse_public_file(path: Path) -> None:
    """Closing the file could break whatever reads the rest of it, as with /etc/hosts. So its owner must choose."""
    status = files.regular_file(path)
    if status and status.st_mode & stat.S_IROTH:
        mode = stat.S_IMODE(status.st_mode)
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
        ValueType("regular expression", _parse_pattern, {"type": "string"}),
        "Lines to replace: the first becomes `line`, and the rest in its section are dropped.",
        None,
    )
    section: str | None = option(
        ValueType("text", _parse_section, TEXT.schema),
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
        has_line = "line" in given
        has_merge = "merge" in given
        if has_line == has_merge:
            yield "edit", "needs either line or merge"
        elif has_merge:
            for key in ("match", "section"):
                if key in given:
                    yield key, "goes with line, not with merge"
        elif "format" in given:
            yield "format", "goes with merge"

    def apply(self, context: Context) -> bool:
        path = files.resolve(Path(self.edit))
        is_secret = _adds_secret(context)
        if is_secret and self.mode is None:
            _refuse_public_file(path)

        old_text = ""
        if files.regular_file(path):
            # Bytes that are not UTF-8 pass through untouched.
            old_text = path.read_bytes().decode("utf-8", "surrogateescape")

        if self.line is not None:
            new_text = with_line(old_text, self.line, self.match, self.section, path)
            self._warn_of_unplanned_section(context, self.line, old_text, path)
        elif self._is_yaml():
            new_text = self._merged_yaml(old_text)
        else:
            new_text = self._merged_json(old_text)

        data = new_text.encode("utf-8", "surrogateescape")
        return files.write(path, data, find_owner(self.owner), self.mode, is_secret=is_secret)

    def rehearse(self, context: Context) -> None:
        if self.mode is None and _adds_secret(context):
            context.output(b"it adds a secret and has no mode: it fails if everyone can read the file\n")

    def _warn_of_unplanned_section(self, context: Context, line: str, text: str, path: Path) -> None:
        if self.match is None or self.section is not None:
            return
        last_section = section_by_chance(text, line, self.match, path)
        if last_section:
            context.warn(f'nothing in {path} matches, so the line went to its last section, "{last_section}"')

    def _is_yaml(self) -> bool:
        if self.format:
            return self.format == "yaml"
        return self.edit.endswith((".yaml", ".yml"))

    def _merged_json(self, text: str) -> str:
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
        # This loads a YAML library, which is slow, and which no other edit needs.
        from agent.provision import yaml_edit

        if not self.format:
            # A file that holds JSON stays JSON, whatever its name.
            with contextlib.suppress(ValueError, RecursionError):
                document = json.loads(text.removeprefix(_BYTE_ORDER_MARK))
                if document is not None:
                    return with_merged(text, self.merge or {})

        try:
            return yaml_edit.with_merged(text, self.merge or {})
        except NotAnObject:
            raise failure(f"{self.edit} does not hold a YAML mapping", "replace it with a file step") from None
        except (ValueError, RecursionError) as error:
            message = f"cannot merge into {self.edit}: {error}"
            raise failure(message, "mend it, or replace it with a file step") from None
