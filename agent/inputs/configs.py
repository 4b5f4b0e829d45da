"""Reads a config with all its includes, outside a run."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

from agent.config.loader import Document, Loader
from agent.config.plan import Plan
from agent.config.settings import Settings
from agent.config.sources import beside, read_document
from agent.errors import AgentError
from agent.inputs.names import Names
from agent.steps.options import LINE, options_of


class Config(NamedTuple):
    plan: Plan
    # The keys are those under which a run saves its documents. The first document's is empty.
    # An include's is two lines: its parent's source, and its item of `include` as written.
    documents: Mapping[str, Document]


def read_config(source: str, names: Names, read: Callable[[str], Document] | None = None) -> Config:
    """`read` replaces the usual way of getting a document from its source."""
    scope = names.scope

    def read_one(source: str) -> Document:
        if read:
            return read(source)
        return read_document(source, scope.aws, scope.deadline)

    root = read_one(source)
    documents = {"": root}

    def include(item: Any, parent: Document, settings: Mapping[str, Any]) -> Document:
        _apply_settings(settings, names)
        name = LINE.convert(names.value_of(item))
        document = read_one(beside(parent.source, name))
        return documents.setdefault(f"{parent.source}\n{item}", document)

    plan = Loader(include, scope.known).load(root)
    _apply_settings(plan.settings, names)
    return Config(plan, documents)


def _apply_settings(settings: Mapping[str, Any], names: Names) -> None:
    """Of the config's `env`, only the region applies here: its proxy and its endpoints are the instance's."""
    options = options_of(Settings)
    names.scope.declared = options["vars"].type.convert(settings.get("vars"))

    env = options["env"].type.convert(settings.get("env"))
    if not isinstance(env, dict):
        return
    region = env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION")
    if region:
        with contextlib.suppress(AgentError):
            os.environ["AWS_REGION"] = str(names.value_of(region))
