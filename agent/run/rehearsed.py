"""What the agent does differently under `rehearse`: it shows steps, and names the flag for whatever is missing."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
from collections.abc import Container, Iterator, Sequence
from typing import Any

from agent.aws.s3 import Location
from agent.config.plan import Step
from agent.config.scope import Evaluation, Scope
from agent.errors import AgentError, Missing
from agent.host.layout import Layout
from agent.host.process import Sink
from agent.logs import log
from agent.state.rehearsal import Rehearsal
from agent.steps.action import Action, Context, Skip
from agent.steps.options import as_text

SHOWN = "shown, not run"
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


@contextlib.contextmanager
def missing_object_forgiven(source: str, layout: Layout) -> Iterator[None]:
    """Outside a rehearsal it does nothing. Where steps really run, it only adds the flag to the error."""
    try:
        yield
    except Missing as error:
        if not (layout.rehearsal and source.startswith("s3://")):
            raise
        rehearsal, source = Rehearsal.of(layout), source.partition("#sha256=")[0]
        forgiven = rehearsal.stands_in and (
            _STAND_IN in source or Location.parse(source).bucket not in rehearsal.buckets
        )
        _report(error, "--object", f"{source}={'DIR' if source.endswith('/') else 'FILE'}", forgiven)


def show(step: Step, action: Action, context: Context, evaluation: Evaluation, known: Container[str]) -> Skip:
    """Put the step's values in its log, where secrets are masked, and check what can be checked."""
    _show_values(step, evaluation, context.output)
    with missing_object_forgiven(getattr(action, "fetch", ""), context.layout):
        action.rehearse(context)
    if (name := getattr(action, "capture", None)) and name not in known:
        context.captured[name] = f"{_STAND_IN}-{name}"
        log.warning("not_supplied", flag=f"--var {name}=VALUE", stood_in=True)
    return Skip("sensitive, so neither shown nor run" if step.sensitive else SHOWN)


def forgive_stand_in(error: AgentError, step: Step, evaluation: Evaluation, output: Sink) -> None:
    """That a stand-in is no digest, say, is not the config's fault."""
    if error.code == "expression_failed" and _STAND_IN in error.message and Rehearsal.of(Layout()).stands_in:
        _show_values(step, evaluation, output)
        raise Skip("its values cannot be checked with a stand-in") from error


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
