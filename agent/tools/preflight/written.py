"""Finds the files that a cloud-config's `write_files` writes."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

from agent.tools.preflight.places import Excerpt, excerpt_of_node, item_nodes, value_node
from agent.userdata.cloud_config import as_list, kept_lists, valid_cloud_configs
from agent.userdata.parts import UserdataPart, gunzip
from agent.userdata.unrun import decode_base64


def written_file(file: str, parts: Sequence[UserdataPart], path: str) -> Excerpt | None:
    """Return the file's text, or None unless the userdata holds all of it."""
    written = None
    for part, config in valid_cloud_configs(kept_lists(parts, "write_files")):
        entries = as_list(config.get("write_files"))
        for entry, node in zip(entries, item_nodes(part, "write_files", len(entries))):
            if not isinstance(entry, dict) or _absolute(str(entry.get("path"))) != _absolute(path):
                continue
            text = _content(entry)
            if not text or "source" in entry:
                written = None
                continue
            excerpt = excerpt_of_node(file, part, value_node(node, "content"), text)
            written = _appended(written, excerpt) if entry.get("append") else excerpt
    return written


def written_paths(parts: Sequence[UserdataPart]) -> list[str]:
    paths = []
    for _, config in valid_cloud_configs(kept_lists(parts, "write_files")):
        for entry in as_list(config.get("write_files")):
            if isinstance(entry, dict) and entry.get("path"):
                paths.append(str(entry["path"]))
    return paths


def _absolute(path: str) -> str:
    return posixpath.normpath(posixpath.join("/", path))


def _content(entry: Mapping[str, Any]) -> str:
    content = entry.get("content") or ""
    data = content if isinstance(content, bytes) else str(content).encode("utf-8", "replace")
    # cloud-init knows this encoding as b64, base64, gz+b64 and so on.
    if "64" in str(entry.get("encoding")):
        data = decode_base64(data)
    return gunzip(data).decode("utf-8", "replace")


def _appended(earlier: Excerpt | None, later: Excerpt) -> Excerpt | None:
    if earlier is None:
        return None
    return Excerpt(earlier.text + later.text, [*earlier.places[:-1], *later.places])
