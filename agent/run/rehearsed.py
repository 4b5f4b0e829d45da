"""What the agent does differently under `rehearse`: it shows steps, and names the flag for whatever is missing."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from agent.aws.s3 import Location
from agent.config.plan import Step
from agent.config.scope import Scope
from agent.durations import show_duration
from agent.errors import Missing
from agent.host.layout import Layout
from agent.logs import log
from agent.state.rehearsal import Rehearsal
from agent.steps.action import Action, Context, Skip
from agent.steps.options import DURATION, MODE, ValueType, as_text, options_of

SHOWN = "shown, not run"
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
        return "-".join(["STAND-IN", *re.findall(r"[A-Za-z0-9]+", " ".join(arguments))])


@contextlib.contextmanager
def missing_object_forgiven(source: str, layout: Layout) -> Iterator[None]:
    try:
        yield
    except Missing as error:
        if not (layout.rehearsal and source.startswith("s3://")):
            raise
        rehearsal, source = Rehearsal.of(layout), source.partition("#sha256=")[0]
        forgiven = rehearsal.stands_in and Location.parse(source).bucket not in rehearsal.buckets
        _report(error, "--object", f"{source}={'DIR' if source.endswith('/') else 'FILE'}", forgiven)


def show(step: Step, action: Action, context: Context, scope: Scope) -> Skip:
    """Put the step's values in its log, where secrets are masked, and check what can be checked."""
    for key, option in options_of(step.action).items():
        if key in step.options:
            text = _described(getattr(action, option.attribute), option.type).rstrip("\n")
            lines = f"\n{text}".replace("\n", "\n  ") if "\n" in text else f" {text}"
            context.output(f"{key}:{lines}\n".encode("utf-8", "backslashreplace"))
    with missing_object_forgiven(getattr(action, "fetch", ""), context.layout):
        action.rehearse(context)
    if (name := getattr(action, "capture", None)) and name not in scope.known:
        scope.set(name, f"STAND-IN-{name}", False)
        log.warning("not_supplied", flag=f"--var {name}=VALUE", stood_in=True)
    return Skip("sensitive, so neither shown nor run" if step.sensitive else SHOWN)


def _described(value: Any, type: ValueType) -> str:
    """Text is left unquoted, so that a secret in it keeps the form in which it is masked."""
    if type is MODE:
        return f"{value:04o}"
    if type is DURATION:
        return show_duration(value)
    if isinstance(value, dict) and all(isinstance(item, (str, tuple)) for item in value.values()):
        return "\n".join(f"{key}={_described(item, type)}" for key, item in value.items())
    return f"[{', '.join(map(as_text, value))}]" if isinstance(value, tuple) else as_text(value)


def _report(error: Missing, flag: str, argument: str, stood_in: bool) -> None:
    flag = f"{flag} {shlex.quote(argument)}"
    log.warning("not_supplied", flag=flag, stood_in=stood_in)
    if not stood_in:
        error.hint = f"in a rehearsal, supply it with {flag}"
        raise error
