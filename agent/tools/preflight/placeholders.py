"""Recognises what a template tool fills in before userdata is used. Such a value is unknown, and so never wrong."""

from __future__ import annotations

import re

# It stands for an unknown value in an argument. No real argument can hold it, and the command line's parsers pass it.
UNKNOWN = "\0"

# These match a value as CloudFormation, Terraform, Jinja, Go and ERB write it, and then a condition or a loop.
_VALUE = r"\$\{(?:[^{}\n]|\{[^{}\n]*\})*\}|\{\{[^\n]{0,500}?\}\}|<%=[^\n]{0,500}?%>"
_DIRECTIVE = r"%\{~?\s*(?:if|else|endif|for|endfor)\b[^\n]{0,500}?\}|\{%[^\n]{0,500}?%\}|<%[^=][^\n]{0,500}?%>"
PLACEHOLDER = re.compile(f"{_VALUE}|{_DIRECTIVE}")
DIRECTIVE = re.compile(_DIRECTIVE)
# This adds what a format string or sed fills in. Those are too common in other text to be trusted outside an argument.
_IN_ARGUMENT = re.compile(rf"{PLACEHOLDER.pattern}|\{{[\w.]*\}}|%s|@\w+@|__[A-Z][A-Z0-9_]*__")
# This is Terraform's way to write many lines at once.
_ENCODED = r"\$\{(?:yaml|json)encode\([\s\S]*?\)\}"
# This matches a placeholder that has a line to itself.
_ALONE = re.compile(rf"(?m)^[ \t]*(?:{PLACEHOLDER.pattern}|{_ENCODED})[ \t]*(?=\r?$)")


def with_unknowns(argument: str) -> str:
    return _IN_ARGUMENT.sub(UNKNOWN, argument)


def without_placeholders(text: str) -> str:
    """Everything keeps its line and column. A value becomes a shell variable, which YAML takes for plain text."""
    text = _ALONE.sub(_blanks, text)
    text = DIRECTIVE.sub(_blanks, text)
    return PLACEHOLDER.sub(_variable, text)


def _blanks(match: re.Match[str]) -> str:
    return re.sub(r".", " ", match[0])


def _variable(match: re.Match[str]) -> str:
    return "$".ljust(len(match[0]), "_")
