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
_BYTE_ORDER_MARK = "\ufeff"
_NEVER_WRAP = 1 << 30
_DEFAULT_INDENT = 2
_BLOCK_STYLES = ("|", ">")


class _Dumper(yaml.SafeDumper):
    """Quotes all but plain words, as YAML 1.1 and 1.2 differ on what is a number."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        if tag.endswith(":str") and not _WORD.fullmatch(value):
            style = '"'
        return super().represent_scalar(tag, value, style)


def with_merged(text: str, new: Mapping[str, Any]) -> str:
    """Return the merged text, or the same text if it holds all of `new` already. Raises ValueError."""
    with_lf = text.replace("\r\n", "\n")
    head = _head(with_lf)
    body = with_lf.removeprefix(head)
    addition = yaml.dump(dict(new), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=_NEVER_WRAP)

    try:
        merged = _merged_body(body, addition) if body else addition
        # An anchor can carry a change to where it was not meant. A second reader sees that, whatever the cause.
        if _read(merged) != _overlaid(_read(body), _read(addition)):
            raise ValueError("more would change than is named, through an anchor, a tag or a folded text")
    except (YAMLError, yaml.YAMLError) as error:
        raise ValueError(_describe(error, lines_above=head.count("\n"))) from None
    if merged == body or not new:
        return text

    ends_mid_line = head.strip(_BYTE_ORDER_MARK) and not head.endswith("\n")
    if ends_mid_line:
        head += "\n"
    result = head + merged
    if "\r\n" in text:
        return result.replace("\n", "\r\n")
    return result


def _describe(error: Exception, lines_above: int) -> str:
    problem = str(getattr(error, "problem", None) or error)
    # The value is left out, as it may be a secret.
    problem = problem.partition(" with value ")[0]
    mark = getattr(error, "problem_mark", None)
    if not mark:
        return problem
    return f"{problem} on line {lines_above + mark.line + 1}"


def _head(text: str) -> str:
    """Return a byte-order mark and all that comes before the first key. The library would drop some of it."""
    end = 1 if text.startswith(_BYTE_ORDER_MARK) else 0
    for line in text[end:].split("\n"):
        if not _HEAD_LINE.fullmatch(line):
            break
        end += len(line) + 1
    return text[:end]


def _mapping_indent(body: str) -> int:
    """Return the indent of the first mapping within a top-level key."""
    lines = [line for line in body.split("\n") if line.strip() and not line.lstrip().startswith("#")]
    for parent, child in zip(lines, lines[1:]):
        key = child.lstrip(" ")
        is_indented_key = key != child and not key.startswith("-")
        if is_indented_key and _OPENS_BLOCK.fullmatch(parent):
            return len(child) - len(key)
    return _DEFAULT_INDENT


def _merged_body(body: str, addition: str) -> str:
    root = ruamel.yaml.YAML().compose(body)
    if not isinstance(root, MappingNode):
        raise NotAnObject

    changed = _merge(root, ruamel.yaml.YAML().compose(addition), is_root=True)
    if not changed:
        return body

    _keep_anchors(root)
    output = io.StringIO()
    _writer_like(body).serialize(root, output)
    return output.getvalue()


def _writer_like(body: str) -> ruamel.yaml.YAML:
    """Make a writer that indents as this text does."""
    _, list_indent, dash_offset = load_yaml_guess_indent(body)
    has_no_list = dash_offset is None
    if has_no_list:
        list_indent = _DEFAULT_INDENT
        dash_offset = 0

    writer = ruamel.yaml.YAML()
    writer.width = _NEVER_WRAP
    writer.indent(_mapping_indent(body), list_indent, dash_offset)
    return writer


def _keep_anchors(node: Any) -> None:
    """Pin the anchors' names, as the library would number them afresh."""
    if isinstance(node.anchor, str):
        anchor: Any = Anchor()
        anchor.value = node.anchor
        anchor.always_dump = True
        node.anchor = anchor

    if isinstance(node, MappingNode):
        for key, value in node.value:
            _keep_anchors(key)
            _keep_anchors(value)
    elif isinstance(node, SequenceNode):
        for item in node.value:
            _keep_anchors(item)


def _merge(old: Any, new: Any, is_root: bool = False) -> bool:
    """Merge one mapping node into another, and tell whether anything changed."""
    changed = False
    for key, value in new.value:
        places = [place for place, (old_key, _) in enumerate(old.value) if old_key.value == key.value]
        if not places:
            if not is_root and not old.flow_style:
                _move_later_comments(_last_part(old), _last_part(value))
            old.value.append((key, value))
            changed = True

        for place in places:
            old_key, old_value = old.value[place]
            if isinstance(old_value, MappingNode) and isinstance(value, MappingNode):
                changed |= _merge(old_value, value)
            elif _meaning(old_value) != _meaning(value):
                old.value[place] = (old_key, _in_place_of(old_value, value))
                changed = True
    return changed


def _move_later_comments(old: Any, new: Any) -> None:
    """Comments on lines of their own are about the next section, so a new key goes before them."""
    token = old.comment[0] if old.comment else None
    if not token or _is_block_scalar(old):
        return

    same_line, _, later_lines = token.value.partition("\n")
    if later_lines:
        token.value = f"{same_line}\n"
        new.comment = [CommentToken(f"\n{later_lines}", CommentMark(0)), None]


def _in_place_of(old: Any, new: Any) -> Any:
    """The new value takes the comments that follow the old, as they belong to the lines after it too."""
    if isinstance(old, SequenceNode) and isinstance(new, SequenceNode):
        new.flow_style = old.flow_style or new.flow_style

    old_end = _last_part(old)
    new_end = _last_part(new)
    if not _is_block_scalar(new_end):
        new_end.comment = old_end.comment
    return new


def _is_block_scalar(node: Any) -> bool:
    return isinstance(node, ScalarNode) and node.style in _BLOCK_STYLES


def _last_part(node: Any) -> Any:
    """Find the innermost node at the end of this one, which holds the comments that follow."""
    if isinstance(node, ScalarNode) or node.flow_style or not node.value:
        return node
    if isinstance(node, MappingNode):
        _, last_value = node.value[-1]
        return _last_part(last_value)
    return _last_part(node.value[-1])


def _meaning(node: Node) -> object:
    if isinstance(node, MappingNode):
        return {str(key.value): _meaning(value) for key, value in node.value}
    if isinstance(node, SequenceNode):
        return [_meaning(item) for item in node.value]

    # The tag under YAML 1.1 counts too, as there a plain `on` is not text.
    is_plain = not getattr(node, "style", None)
    resolver: Any = yaml.resolver.Resolver()
    older_tag = resolver.resolve(yaml.ScalarNode, node.value, (is_plain, False))
    return str(node.tag), older_tag, node.value


def _read(text: str) -> Any:
    """Read the text with PyYAML. Each scalar keeps its tag and is not converted, so that any tag will do."""
    root = yaml.compose(text, yaml.SafeLoader)
    return _tagged_values(root) if root else {}


def _tagged_values(node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        yaml.constructor.SafeConstructor().flatten_mapping(node)
        return {str(key.value): _tagged_values(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_tagged_values(item) for item in node.value]
    if node.tag.endswith(":null"):
        return None
    return node.tag, node.value


def _overlaid(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    result = dict(old)
    for key, value in new.items():
        result[key] = _overlaid(old.get(key), value)
    return result
