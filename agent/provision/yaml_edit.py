"""Merges into a YAML mapping. It works on the nodes, which keep their comments and their spelling."""

from __future__ import annotations

import io
import re
from collections.abc import Mapping
from typing import Any

import ruamel.yaml
import yaml
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.util import load_yaml_guess_indent

from agent.provision.json_edit import NotAnObject

# A byte-order mark, and all that comes before the first key. The library would drop some of it.
_HEAD = re.compile(r"\ufeff?(?:(?:[ \t]*(?:#.*)?|%.*|---[ \t]*(?:#.*)?)(?:\n|\Z))*")


def with_merged(text: str, new: Mapping[str, Any]) -> str:
    """The same text if it holds all that already. Raises ValueError."""
    lines = text.replace("\r\n", "\n")
    head: str = _HEAD.findall(lines)[0]
    body, addition = lines[len(head) :], yaml.safe_dump(dict(new), sort_keys=False, allow_unicode=True, width=1 << 30)
    try:
        merged = _merged_body(body, addition) if body else addition
        # An anchor can carry a change to where it was not meant. A second reader sees that, whatever the cause.
        if _texts(merged) != _overlaid(_texts(body) or {}, _texts(addition)):
            raise ValueError("the merge would change more than it names, as through an anchor")
    except (YAMLError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f" on line {head.count(chr(10)) + mark.line + 1}" if mark else ""
        raise ValueError(f"{getattr(error, 'problem', None) or error}{line}") from None
    if merged == body or not new:
        return text
    whole = head + "\n" * bool(head.strip("\ufeff") and not head.endswith("\n")) + merged
    return whole.replace("\n", "\r\n") if "\r\n" in text else whole


def _merged_body(body: str, addition: str) -> str:
    root = ruamel.yaml.YAML().compose(body)
    if not isinstance(root, MappingNode):
        raise NotAnObject
    if not _merge(root, ruamel.yaml.YAML().compose(addition)):
        return body
    _, list_indent, dash_offset = load_yaml_guess_indent(body)
    nested = re.search(r"(?m)^\S.*:[ \t]*(?:#.*)?\n(?:\s*#.*\n|\s*\n)*( +)[^\s#-]", body)
    writer, output = ruamel.yaml.YAML(), io.StringIO()
    writer.width = 1 << 30
    writer.indent(len(nested[1]) if nested else 2, 2 if dash_offset is None else list_indent, dash_offset or 0)
    writer.serialize(root, output)
    return output.getvalue()


def _merge(old: Any, new: Any) -> bool:
    """Tells whether anything changed."""
    changed = False
    for key, value in new.value:
        places = [place for place, (ours, _) in enumerate(old.value) if ours.value == key.value]
        if not places:
            old.value.append((key, value))
            changed = True
        for place in places:
            our_key, ours = old.value[place]
            if isinstance(ours, MappingNode) and isinstance(value, MappingNode):
                changed |= _merge(ours, value)
            elif _meaning(ours) != _meaning(value):
                old.value[place], changed = (our_key, _in_place_of(ours, value)), True
    return changed


def _in_place_of(old: Any, new: Any) -> Any:
    """The comments that follow a value belong to the lines after it too."""
    if isinstance(old, SequenceNode) and isinstance(new, SequenceNode):
        new.flow_style = old.flow_style or new.flow_style
    last_old, last_new = (_last_part(node) for node in (old, new))
    if not (isinstance(last_new, ScalarNode) and last_new.style in ("|", ">")):
        last_new.comment = last_old.comment
    return new


def _last_part(node: Any) -> Any:
    if isinstance(node, ScalarNode) or node.flow_style or not node.value:
        return node
    return _last_part(node.value[-1][1] if isinstance(node, MappingNode) else node.value[-1])


def _meaning(node: Node) -> object:
    if isinstance(node, MappingNode):
        return {str(key.value): _meaning(value) for key, value in node.value}
    return [*map(_meaning, node.value)] if isinstance(node, SequenceNode) else (str(node.tag), node.value)


def _texts(text: str) -> Any:
    return yaml.load(text, yaml.BaseLoader)


def _overlaid(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return {**old, **{key: _overlaid(old.get(key), value) for key, value in new.items()}}
