"""Merges into a YAML mapping. It works on the nodes, which keep their comments and their spelling."""

from __future__ import annotations

import io
import re
from collections.abc import Mapping
from typing import Any

import ruamel.yaml
import yaml
from ruamel.yaml.anchor import Anchor
from ruamel.yaml.error import CommentMark, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.tokens import CommentToken
from ruamel.yaml.util import load_yaml_guess_indent

from agent.provision.json_edit import NotAnObject

_HEAD_LINE = re.compile(r"(---)?[ \t]*(#.*)?|%.*")
_OPENS_BLOCK = re.compile(r"[^\s#][^#]*:[ \t]*(#.*)?")
_WORD = re.compile(r"(?![yYnN]\Z)[A-Za-z_/][\w./@-]*")


class _Dumper(yaml.SafeDumper):
    """Quotes all but plain words, as YAML 1.1 and 1.2 differ on what is a number."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(
            tag, value, '"' if tag.endswith(":str") and not _WORD.fullmatch(value) else style
        )


def with_merged(text: str, new: Mapping[str, Any]) -> str:
    """The same text if it holds all that already. Raises ValueError."""
    lines = text.replace("\r\n", "\n")
    head = _head(lines)
    body = lines[len(head) :]
    addition = yaml.dump(dict(new), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 30)
    try:
        merged = _merged_body(body, addition) if body else addition
        # An anchor can carry a change to where it was not meant. A second reader sees that, whatever the cause.
        if _read(merged) != _overlaid(_read(body), _read(addition)):
            raise ValueError("more would change than is named, through an anchor, a tag or a folded text")
    except (YAMLError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f" on line {head.count(chr(10)) + mark.line + 1}" if mark else ""
        problem = str(getattr(error, "problem", None) or error).partition(" with value ")[0]  # which may be secret
        raise ValueError(problem + line) from None
    if merged == body or not new:
        return text
    is_mid_line = head.strip("\ufeff") and not head.endswith("\n")
    whole = f"{head}\n{merged}" if is_mid_line else head + merged
    return whole.replace("\n", "\r\n") if "\r\n" in text else whole


def _head(text: str) -> str:
    """A byte-order mark, and all that comes before the first key. The library would drop some of it."""
    end = 1 if text.startswith("\ufeff") else 0
    for line in text[end:].split("\n"):
        if not _HEAD_LINE.fullmatch(line):
            break
        end += len(line) + 1
    return text[:end]


def _mapping_indent(body: str) -> int:
    """That of the first mapping within a top-level key."""
    lines = [line for line in body.split("\n") if line.strip() and not line.lstrip().startswith("#")]
    for parent, child in zip(lines, lines[1:]):
        key = child.lstrip(" ")
        if _OPENS_BLOCK.fullmatch(parent) and key != child and not key.startswith("-"):
            return len(child) - len(key)
    return 2


def _merged_body(body: str, addition: str) -> str:
    root = ruamel.yaml.YAML().compose(body)
    if not isinstance(root, MappingNode):
        raise NotAnObject
    if not _merge(root, ruamel.yaml.YAML().compose(addition), is_root=True):
        return body
    _keep_anchors(root)
    _, list_indent, dash_offset = load_yaml_guess_indent(body)
    writer, output = ruamel.yaml.YAML(), io.StringIO()
    writer.width = 1 << 30
    writer.indent(_mapping_indent(body), 2 if dash_offset is None else list_indent, dash_offset or 0)
    writer.serialize(root, output)
    return output.getvalue()


def _keep_anchors(node: Any) -> None:
    """The library would number them afresh."""
    if isinstance(node.anchor, str):
        name, node.anchor = node.anchor, Anchor()
        node.anchor.value, node.anchor.always_dump = name, True
    for child in () if isinstance(node, ScalarNode) else node.value:
        for part in child if isinstance(child, tuple) else [child]:
            _keep_anchors(part)


def _merge(old: Any, new: Any, is_root: bool = False) -> bool:
    """Tells whether anything changed."""
    changed = False
    for key, value in new.value:
        places = [place for place, (ours, _) in enumerate(old.value) if ours.value == key.value]
        if not places:
            if not (is_root or old.flow_style):
                _move_later_comments(_last_part(old), _last_part(value))
            old.value.append((key, value))
            changed = True
        for place in places:
            our_key, ours = old.value[place]
            if isinstance(ours, MappingNode) and isinstance(value, MappingNode):
                changed |= _merge(ours, value)
            elif _meaning(ours) != _meaning(value):
                old.value[place], changed = (our_key, _in_place_of(ours, value)), True
    return changed


def _move_later_comments(old: Any, new: Any) -> None:
    """Those on lines of their own are about the next section, so a new key goes before them."""
    if old.comment and (token := old.comment[0]) and getattr(old, "style", None) not in ("|", ">"):
        own, _, later = token.value.partition("\n")
        if later:
            token.value, new.comment = f"{own}\n", [CommentToken(f"\n{later}", CommentMark(0)), None]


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
    if isinstance(node, SequenceNode):
        return [*map(_meaning, node.value)]
    is_plain = not getattr(node, "style", None)
    resolver: Any = yaml.resolver.Resolver()  # to YAML 1.1, a plain `on` is not text
    return str(node.tag), resolver.resolve(yaml.ScalarNode, node.value, (is_plain, False)), node.value


def _read(text: str) -> Any:
    """With types, but with nothing converted, so that any tag will do."""

    def plain(node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            yaml.constructor.SafeConstructor().flatten_mapping(node)
            return {str(key.value): plain(value) for key, value in node.value}
        if isinstance(node, yaml.SequenceNode):
            return [*map(plain, node.value)]
        return None if node.tag.endswith(":null") else (node.tag, node.value)

    return plain(root) if (root := yaml.compose(text, yaml.SafeLoader)) else {}


def _overlaid(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return {**old, **{key: _overlaid(old.get(key), value) for key, value in new.items()}}
