"""A config with all its includes, read outside a run."""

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
    # As a run saves them: the first under "", and each include under its parent's source and its item, a line each.
    documents: Mapping[str, Document]


def read_config(source: str, names: Names, read: Callable[[str], Document] | None = None) -> Config:
    scope = names.scope
    reader = read or (lambda name: read_document(name, scope.aws, scope.deadline))
    documents = {"": reader(source)}

    def include(item: Any, parent: Document, settings: Mapping[str, Any]) -> Document:
        _adopt(settings, names)
        document = reader(beside(parent.source, LINE.convert(names.expand(item)[0])))
        return documents.setdefault(f"{parent.source}\n{item}", document)

    plan = Loader(include, scope.known).load(documents[""])
    _adopt(plan.settings, names)
    return Config(plan, documents)


def _adopt(settings: Mapping[str, Any], names: Names) -> None:
    """Of the config's `env`, only the region applies here: its proxy and its endpoints are the instance's."""
    options = options_of(Settings)
    names.scope.declared = options["vars"].type.convert(settings.get("vars"))
    env = options["env"].type.convert(settings.get("env"))
    if isinstance(env, dict) and (region := env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION")):
        with contextlib.suppress(AgentError):
            os.environ["AWS_REGION"] = str(names.expand(region)[0])
