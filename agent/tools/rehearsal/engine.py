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
from agent.steps.cloud_init import AwaitCloudInit
from agent.steps.options import as_text
from agent.steps.ready import Ready
from agent.tools.rehearsal.settings import SHOWN, STAND_IN, Rehearsal

HEALTH_PAUSE_SECONDS = 0.5
_CALLS = ("aws", "attach")
_CHOICE = re.compile(r"\{[{%][^}]*?\b(?:if|elif|for)\b([^}]*)")
_FLAGS = {"tag": "--tag", "ssm": "--parameter", "secret": "--secret", "imds": "--imds"}


class RehearsedScope(Scope):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._rehearsal = Rehearsal.of(Layout())

    def given_facts(self) -> Mapping[str, str]:
        return self._rehearsal.facts

    def may_get_tag(self, key: str) -> bool:
        return key in Rehearsal.of(Layout()).tags

    def instead_of(self, lookup: str, arguments: Sequence[str], error: Missing) -> Any:
        name, *key = arguments or ["NAME"]
        value = json.dumps({key[0]: "VALUE"}) if key else "VALUE"
        lacks_only_the_key = lookup == "secret" and not error.answer
        _report(error, _FLAGS[lookup], f"{name}={value}", Rehearsal.of(Layout()).stands_in and not lacks_only_the_key)
        # Spelt so that it passes for a bucket, an account or part of a path.
        return "-".join([STAND_IN, *re.findall(r"[A-Za-z0-9]+", " ".join(arguments))])


class _Preparation(Preparation):
    def read_include(self, source: str) -> Document:
        with _missing_object_forgiven(source):
            return super().read_include(source)
        return Document(source, "steps: []")

    def own_environment(self, env: Mapping[str, str]) -> dict[str, str]:
        return {}  # a config's own endpoint or proxy must not lead the agent away from the simulated AWS


class _Running(Execution):
    def condition_holds(self, when: str, evaluation: Evaluation) -> bool:
        with self._unless_it_lacks_a_capture(when):
            holds = super().condition_holds(when, evaluation)
        if not holds or self._is_strict():
            self._skip_for_want_of_capture(when)
        return holds

    def evaluate_items(self, evaluation: Evaluation) -> tuple[list[Any], bool]:
        self._skip_for_want_of_capture(self.step.each)
        return super().evaluate_items(evaluation)

    def _is_strict(self) -> bool:
        return not Rehearsal.of(Layout()).stands_in

    def build_action(self, evaluation: Evaluation) -> tuple[Action, frozenset[str]]:
        if self._is_strict():  # a value has branches too
            self._skip_for_want_of_capture(_CHOICE.findall(str(dict(self.step.options))))
        try:
            with self._unless_it_lacks_a_capture(dict(self.step.options)):
                return super().build_action(evaluation)
        except AgentError as error:
            # That a stand-in is no digest, say, is not the config's fault.
            if error.code == "expression_failed" and STAND_IN in error.message and Rehearsal.of(Layout()).stands_in:
                _show_values(self.step, evaluation, self.output.write)
                raise Skip("its values cannot be checked with a stand-in") from error
            raise

    def perform(self, action: Action, context: Context, evaluation: Evaluation) -> bool:
        if isinstance(action, Ready) and action.is_unit:
            raise Skip("a rehearsal has no units")
        if (changed := self._take_reply(action, context)) is not None:
            return changed
        with _missing_object_forgiven(getattr(action, "fetch", "")):
            return super().perform(action, context, evaluation)
        return False

    def _take_reply(self, action: Action, context: Context) -> bool | None:
        """None unless it is a call whose reply a flag has given."""
        if self.step.kind not in _CALLS:
            return None
        from agent.tools.rehearsal import calls

        rehearsal = Rehearsal.of(Layout())
        calls.check_policy(action, context, rehearsal)
        name = calls.name_of(action)
        return calls.take_reply(action, rehearsal.replies[name], context) if name in rehearsal.replies else None

    def _stand_in(self, flag: str) -> None:
        """For what the step would have captured."""
        for name in self.step.captures():
            if name not in self.shared.scope.known:
                self.shared.values.capture({name: f"{STAND_IN}-{name}"}, False, "all" if self.step.item else "")
                log.warning("not_supplied", flag=flag or f"--var {name}=VALUE", stood_in=True)

    @contextlib.contextmanager
    def _unless_it_lacks_a_capture(self, value: object) -> Iterator[None]:
        try:
            yield
        except AgentError as error:
            if error.code == "expression_failed":
                self._skip_for_want_of_capture(value)
            raise

    def _skip_for_want_of_capture(self, value: object) -> None:
        scope = self.shared.scope
        stood_in = {name for name, (known, _) in scope.known.items() if f"{STAND_IN}-{name}" in str(known)}
        if not (lacking := sorted(stood_in & _vars_in(value, scope.declared))):
            return
        why = f"it depends on vars.{lacking[0]}, which a step that was only shown would capture"
        if self._is_strict():
            raise AgentError("input_unknown", why, "supply that with the --var or the --reply that is listed above")
        self._stand_in("")
        raise Skip(why)


class _Showing(_Running):
    def may_retry(self, error: BaseException) -> bool:
        return False  # nothing runs, so nothing would be different next time

    def begin_capture_lists(self) -> None:
        """What is not captured must be seen to be missing."""

    def perform(self, action: Action, context: Context, evaluation: Evaluation) -> bool:
        """Put the step's values in its log, where secrets are masked, and check what can be checked."""
        if isinstance(action, AwaitCloudInit):  # It only judges the records under the temporary root.
            return super().perform(action, context, evaluation)
        _show_values(self.step, evaluation, context.output)
        with _missing_object_forgiven(getattr(action, "fetch", "")):
            action.rehearse(context)
        if self._take_reply(action, context) is not None:
            self.store_captures(context)
        elif self.step.kind in _CALLS:
            from agent.tools.rehearsal.calls import name_of

            self._stand_in(f"--reply {name_of(action)}=FILE")
        else:
            self._stand_in("")
        raise Skip("sensitive, so neither shown nor run" if self.step.sensitive else SHOWN)


def _vars_in(value: object, declared: Mapping[str, Any]) -> set[str]:
    """Those that it names, and those that they name in turn."""
    found, texts = set[str](), [str(value)]
    while texts:
        names = set(re.findall(r"\bvars(?:\.|\[\W+)(\w+)", texts.pop())) - found
        found |= names
        texts += [str(declared[name]) for name in names if name in declared]
    return found


class RehearsedEngine(Engine):
    """Under `--execute`."""

    scope_type = RehearsedScope
    preparation_type = _Preparation
    execution_type: type[Execution] = _Running

    def record_fingerprint(self) -> str:
        """A rehearsal's versions are made up."""
        return ""

    def health_settings(self) -> dict[str, Any] | None:
        health = super().health_settings()
        return health and {**health, "every": min(health["every"], HEALTH_PAUSE_SECONDS)}


class ShowingEngine(RehearsedEngine):
    execution_type = _Showing

    def begin_downloads(self, steps: list[Step]) -> None:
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
            STAND_IN in source or Location.parse(source).bucket not in rehearsal.buckets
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
