"""Symbols stand in a template's text for what only a deployment knows, such as the stack's name.

A symbol is one plain word that spells out its name in hex. So it passes through shell, YAML and `policy` unchanged,
and two uses of one value can still be seen to be the same.
"""

from __future__ import annotations

import re

from agent.tools.preflight.placeholders import UNKNOWN

SYMBOL = re.compile(r"xcfn((?:[0-9a-f]{2})+)x")


def symbol(name: str) -> str:
    plain_name = re.sub(r"[^\w:.-]+", "_", name, flags=re.ASCII)
    return f"xcfn{plain_name.encode().hex()}x"


STACK_NAME = symbol("AWS::StackName")
STACK_ID = symbol("AWS::StackId")
PARTITION = symbol("AWS::Partition")
REGION = symbol("AWS::Region")
ACCOUNT = symbol("AWS::AccountId")


def is_known(text: str) -> bool:
    """Return whether the text has neither a symbol nor a shell variable."""
    return UNKNOWN not in text and not SYMBOL.search(text)


def shown(text: str) -> str:
    """Write each symbol as Fn::Sub would."""
    return SYMBOL.sub(_placeholder, text).replace(UNKNOWN, "...")


def _placeholder(match: re.Match[str]) -> str:
    name = bytes.fromhex(match[1]).decode("ascii", "replace")
    return "${" + name + "}"
