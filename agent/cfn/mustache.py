"""Renders the Mustache templates of the `files` section, as AWS's helper does."""

from __future__ import annotations

import html
from collections.abc import Mapping
from typing import Any

import pystache

from agent.steps.action import failure

# pystache drops all that comes before a section that is not closed, and says nothing.
# So this is put in front of each template, and its loss shows the fault.
_SENTINEL = "\0\n"


def render(template: str, values: Mapping[str, Any]) -> bytes:
    # With no partials of its own, the renderer would look for them on the disk.
    renderer = pystache.Renderer(escape=_escape, partials={})
    try:
        text: str = renderer.render(_SENTINEL + template, values)
        if not text.startswith(_SENTINEL):
            raise ValueError("a section is not closed")
    except (pystache.parser.ParsingError, IndexError, ValueError, RecursionError) as error:
        raise failure(f"it is not a valid Mustache template: {error}", 'mend it, or leave out "context"') from None
    return text.removeprefix(_SENTINEL).encode("utf-8", "surrogateescape")


def _escape(text: str) -> str:
    """Escape HTML's special characters, but for the apostrophe."""
    return html.escape(text, quote=False).replace('"', "&quot;")
