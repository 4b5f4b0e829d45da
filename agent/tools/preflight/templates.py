"""Makes parts that are still templates fit to be checked, and names those that no values could make valid."""

from __future__ import annotations

import re
from collections.abc import Sequence

import jinja2
import yaml

from agent.config.problems import Problem
from agent.tools.preflight.placeholders import PLACEHOLDER, without_placeholders
from agent.tools.preflight.places import position_in_part
from agent.tools.preflight.programs import COMMAND_LISTS, is_command
from agent.userdata.cloud_config import InvalidCloudConfig, parse_cloud_config
from agent.userdata.parts import CLOUD_CONFIG, TEMPLATE, UserdataPart, type_by_start

_JINJA_PREAMBLE = re.compile(r"(\s*## *template:[^\n]*)?(\s|\{%.*?%\}|\{#.*?#\})*", re.IGNORECASE | re.DOTALL)


def readable_parts(file: str, parts: Sequence[UserdataPart]) -> tuple[list[UserdataPart], list[Problem]]:
    """A part that cannot be read is returned empty, beside a problem that says why."""
    readable = []
    problems: list[Problem] = []
    for part in parts:
        character = part.unreadable_character
        if character:
            problems.append(_unreadable(file, part, character))
            part = part._replace(data=b"")
        is_jinja = part.type == TEMPLATE
        if is_jinja:
            part = _jinja_body(file, part, problems)
        if part.type == CLOUD_CONFIG:
            part = _readable_cloud_config(file, part, problems, is_jinja=is_jinja)
        readable.append(part)
    return readable, problems


def _unreadable(file: str, part: UserdataPart, character: re.Match[str]) -> Problem:
    lines_so_far = part.text[: character.end()].split("\n")
    position = position_in_part(file, part, len(lines_so_far), len(lines_so_far[-1]))
    message = f"cloud-init cannot read U+{ord(character[0]):04X} in a MIME part, so it runs none of {part.name}"
    advice = "remove the character, or put the part in base64, with Content-Transfer-Encoding: base64"
    return Problem(position, f"{message}: {advice}")


def _jinja_body(file: str, part: UserdataPart, problems: list[Problem]) -> UserdataPart:
    try:
        jinja2.Environment(extensions=["jinja2.ext.do"]).parse(part.text)
    except jinja2.TemplateSyntaxError as error:
        message = f"cloud-init cannot render this template, and runs none of it: {error.message}"
        advice = "put text that is not Jinja between {% raw %} and {% endraw %}"
        problems.append(Problem(position_in_part(file, part, error.lineno), f"{message}; {advice}"))
        return part._replace(data=b"")
    preamble = _JINJA_PREAMBLE.match(part.text)
    assert preamble
    body = part.text[preamble.end() :].encode()
    first_line = part.line_of(preamble[0].count("\n") + 1)
    return part._replace(type=type_by_start(body) or TEMPLATE, data=body, line=first_line)


def _readable_cloud_config(file: str, part: UserdataPart, problems: list[Problem], *, is_jinja: bool) -> UserdataPart:
    if _is_valid(part):
        return part
    filled = _filled(part)
    if _is_valid(filled):
        if not is_jinja:
            message = f"{part.name} is a valid cloud-config only once a template tool has filled in its placeholders"
            problems.append(Problem(position_in_part(file, part), message, warning=True))
        return filled
    try:
        parse_cloud_config(filled.data)
    except InvalidCloudConfig as error:
        problems.append(_invalid(file, part, error)._replace(warning=is_jinja))
        return part._replace(data=b"")
    return filled


def _filled(part: UserdataPart) -> UserdataPart:
    """A list of commands that is wholly a placeholder becomes a comment, as nothing is known of it."""
    text = without_placeholders(part.text)
    for key in COMMAND_LISTS:
        begins_with_placeholder = re.search(rf"(?m)^{key}:\s*(?:{PLACEHOLDER.pattern})", part.text)
        has_items = re.search(rf"(?m)^{key}:(?:\s|#.*$)*-", text)
        if begins_with_placeholder and not has_items:
            text = re.sub(rf"(?m)^{key}:", "#", text)
    return part._replace(data=text.encode())


def _is_valid(part: UserdataPart) -> bool:
    try:
        config = parse_cloud_config(part.data)
    except InvalidCloudConfig:
        return False
    for key in COMMAND_LISTS:
        items = config.get(key, [])
        if not isinstance(items, list) or not all(is_command(item) for item in items):
            return False
    return True


def _invalid(file: str, part: UserdataPart, error: InvalidCloudConfig) -> Problem:
    cause = error.__cause__
    if isinstance(cause, yaml.MarkedYAMLError) and cause.problem_mark:
        position = position_in_part(file, part, error.line, cause.problem_mark.column + 1)
        advice = "check the indentation, and put quotes around text that holds : or # or starts with a symbol"
        why = f"is not valid YAML, so cloud-init runs none of it: {cause.problem}; {advice}"
        return Problem(position, f"this cloud-config {why}")
    advice = "write it as UTF-8 text, with keys such as runcmd: at the left margin"
    return Problem(position_in_part(file, part), f"this cloud-config {error}, so cloud-init runs none of it: {advice}")
