"""Turns the YAML parser's errors into messages that name the likely cause."""

from __future__ import annotations

import re

import yaml

from agent.config.problems import ConfigError, Position, config_error

UNQUOTED_EXPRESSION = 'a value that starts with {{ needs quotes: "{{ ... }}"'


def explain_yaml_error(error: yaml.YAMLError, text: str, name: str) -> ConfigError:
    lines = text.split("\n")
    if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
        return _explain_unreadable_text(lines, name)

    position = Position(name, error.problem_mark.line + 1, error.problem_mark.column + 1)
    line = lines[min(position.line, len(lines)) - 1]
    line_and_previous = "\n".join(lines[max(0, position.line - 2) : position.line])
    cause = _common_cause(line, line_and_previous)
    if cause:
        return config_error(position, cause)

    message = f"not valid YAML: {error.problem}"
    if error.context_mark:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    if re.search(r"[:-] +\{\{", line):
        advice = UNQUOTED_EXPRESSION
    else:
        advice = "check the indentation, and put quotes around text that holds : or # or starts with a symbol"
    return config_error(position, f"{message}; {advice}")


def _explain_unreadable_text(lines: list[str], name: str) -> ConfigError:
    """The parser gives no line for a character that YAML forbids."""
    for number, line in enumerate(lines, start=1):
        match = yaml.reader.Reader.NON_PRINTABLE.search(line)
        if match:
            position = Position(name, number, match.start() + 1)
            return config_error(position, f"control character U+{ord(match[0]):04X}: remove it")
    return config_error(Position(name), "this is not YAML text")


def _common_cause(line: str, line_and_previous: str) -> str:
    if re.match(r"[ -]*\t", line):
        return "this line is indented with a tab: YAML allows only spaces"
    if re.search("(^|:|-) *\u00a0", line_and_previous, re.MULTILINE):
        return "there is a no-break space on this line or the one above, as from a web page: retype it"
    if line.startswith("```"):
        return "this is a Markdown fence, copied with the config: remove it and the closing one"
    if re.search(r"^\s*(//|/\*)", line_and_previous, re.MULTILINE):
        return "there is a // or /* comment on this line or the one above: comments start with #"
    return ""
