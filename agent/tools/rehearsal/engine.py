"""The engine under `rehearse`: it shows steps, and names the flag for whatever is missing."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agent.aws.s3_names import Location
from agent.config.loader import Document
from agent.config.plan import Step
from agent.config.scope import Evaluation, Scope
from agent.engine.engine import Engine
from agent.engine.execution import Execution
from agent.engine.preparation import Preparation
from agent.errors import AgentError, Missing
from agent.host.layout import Layout
from agent.host.process import Sink
from agent.logs import log
from agent.steps.action import Action, Context, Skip
from agent.steps.options import as_text
from agent.tools.rehearsal.settings import SHOWN, Rehearsal

HEALTH_PAUSE_SECONDS = 0.5
_STAND_IN = "STAND-IN"
_FLAGS = {"tag": "--tag", "ssm": "--parameter", "secret": "--secret", "imds": "--imds"}


class RehearsedScope(Scope):
    def may_get_tag(self, key: str) -> bool:
        return key in Rehearsal.of(Layout()).tags

    def instead_of(self, lookup: str, arguments: Sequence[str], error: Missing) -> Any:
        name, *key = arguments or ["NAME"]
        value = json.dumps({key[0]: "VALUE"}) if key else "VALUE"
        lacks_only_the_key = lookup == "secret" and not error.answer
        _report(error, _FLAGS[lookup], f"{name}={value}", Rehearsal.of(Layout()).stands_in and not lacks_only_the_key)
        # Spelt so that it passes for a bucket, an account or part of a path.
        return "-".join([_STAND_IN, *re.findall(r"[A-Za-z0-9]+", " ".join(arguments))])


class _Preparation(Preparation):
    def _read_include(self, source: str) -> Document:
        with _missing_object_forgiven(source):
            return super()._read_include(source)
        return Document(source, "steps: []")

    def _steering(self, env: Mapping[str, str]) -> dict[str, str]:
        return {}  # a config's own endpoint or proxy must not lead the agent away from the simulated AWS


class _Running(Execution):
    def _build(self, evaluation: Evaluation) -> tuple[Action, frozenset[str]]:
        try:
            return super()._build(evaluation)
        except AgentError as error:
            # That a stand-in is no digest, say, is not the config's fault.
            if error.code == "expression_failed" and _STAND_IN in error.message and Rehearsal.of(Layout()).stands_in:
                _show_values(self.step, evaluation, self._output.write)
                raise Skip("its values cannot be checked with a stand-in") from error
            raise

    def _perform(self, action: Action, context: Context, evaluation: Evaluation) -> bool:
        with _missing_object_forgiven(getattr(action, "fetch", "")):
            return super()._perform(action, context, evaluation)
        return False


class _Showing(_Running):
    def _may_retry(self, error: BaseException) -> bool:
        return False  # nothing runs, so nothing would be different next time

    def _perform(self, action: Action, context: Context, evaluation: Evaluation) -> bool:
        """Put the step's values in its log, where secrets are masked, and check what can be checked."""
        _show_values(self.step, evaluation, context.output)
        with _missing_object_forgiven(getattr(action, "fetch", "")):
            action.rehearse(context)
        if (name := getattr(action, "capture", None)) and name not in self._shared.scope.known:
            self._shared.values.capture({name: f"{_STAND_IN}-{name}"}, False)
            log.warning("not_supplied", flag=f"--var {name}=VALUE", stood_in=True)
        raise Skip("sensitive, so neither shown nor run" if self.step.sensitive else SHOWN)


class RehearsedEngine(Engine):
    """Under `--execute`."""

    scope_type = RehearsedScope
    preparation_type = _Preparation
    execution_type: type[Execution] = _Running

    def _fingerprint(self) -> str:
        """A rehearsal's versions are made up."""
        return ""

    def _health(self) -> dict[str, Any] | None:
        health = super()._health()
        return health and {**health, "every": min(health["every"], HEALTH_PAUSE_SECONDS)}


class ShowingEngine(RehearsedEngine):
    execution_type = _Showing

    def _start_downloads(self, steps: list[Step]) -> None:
        """Showing leaves the web alone."""


@contextlib.contextmanager
def _missing_object_forgiven(source: str) -> Iterator[None]:
    """Where steps really run, it only adds the flag to the error."""
    try:
        yield
    except Missing as error:
        if not source.startswith("s3://"):
            raise
        rehearsal, source = Rehearsal.of(Layout()), source.partition("#sha256=")[0]
        forgiven = rehearsal.stands_in and (
            _STAND_IN in source or Location.parse(source).bucket not in rehearsal.buckets
        )
        _report(error, "--object", f"{source}={'DIR' if source.endswith('/') else 'FILE'}", forgiven)


def _show_values(step: Step, evaluation: Evaluation, output: Sink) -> None:
    for key, value in evaluation.expand(dict(step.options))[0].items():
        if value is not None:
            output(f"{_described(key, value)}\n".encode("utf-8", "backslashreplace"))


def _described(key: str, value: Any) -> str:
    """Much as YAML. Text is never quoted, so that a secret in it keeps the form in which it is masked."""
    if isinstance(value, dict):
        text = "".join(f"{_described(name, item)}\n" for name, item in value.items())
    else:
        text = _inline(value)
    return f"{key}:\n{text}".rstrip("\n").replace("\n", "\n  ") if "\n" in text else f"{key}: {text}"


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    # An Init block's steps also hold objects, such as a download's credential.
    return as_text(value) if value is None or isinstance(value, (str, int, float)) else "(not shown)"


def _report(error: Missing, flag: str, argument: str, stood_in: bool) -> None:
    flag = f"{flag} {shlex.quote(argument)}"
    log.warning("not_supplied", flag=flag, stood_in=stood_in)
    if not stood_in:
        error.hint = f"in a rehearsal, supply it with {flag}"
        raise error
