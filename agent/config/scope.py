"""Gives expressions their values, each looked up when it is first needed, and follows secrets through them."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Callable, TypeVar

from agent.aws import parameters
from agent.aws.connection import Aws
from agent.aws.known_secrets import SecretSources, mask_keys
from agent.config import facts
from agent.config.batching import Batch
from agent.config.blocks import conflicts_in
from agent.config.plan import Item
from agent.deadline import Deadline
from agent.errors import AgentError, Missing, Transient
from agent.host.facts import host_facts, typed_fact
from agent.logs import log
from agent.promise import bounds
from agent.promise.record import Reason
from agent.redaction import SECRETS
from agent.redaction.forms import texts_in
from agent.steps.options import Expression, Invalid, as_text, options_of
from agent.terminal import shorten

if TYPE_CHECKING:
    from jinja2.nodes import Template

ABSENT = "absent"  # This stands in place of the version of an input that does not exist.
_NO_DEFAULT: Any = object()
_LONGEST_QUOTE = 40
# A tag that has a default is waited for with this share of the step's time at most.
_SHARE_OF_TIME_FOR_TAGS = 0.25

T = TypeVar("T")
ParameterReader = Callable[[Aws, str, Deadline], parameters.Value]


class NotYet(AgentError):
    """The value cannot be known before its step's turn."""

    def __init__(self) -> None:
        super().__init__("expression_failed", "not known yet")


class Scope:
    """The values that all the steps of one run share."""

    def __init__(
        self,
        aws: Aws,
        overrides: Mapping[str, str],
        deadline: Deadline,
        termination: Mapping[str, Any] | None = None,
    ) -> None:
        self.aws = aws
        self.deadline = deadline
        self.termination = termination
        self.tags_due = deadline.at_most(facts.LATE_TAG_SECONDS)

        # The config's vars, unexpanded.
        self.declared: Mapping[str, Any] = {}
        # The vars that have a value by now, each with whether that is a secret.
        self.known: dict[str, tuple[Any, bool]] = {name: (text, False) for name, text in overrides.items()}
        # The names of the vars that --var gave, and of those that a step will capture.
        self.overridden = frozenset(overrides)
        self.captured_later: frozenset[str] = frozenset()

        # The version of each input that was read from AWS.
        self.inputs: dict[str, str] = {}
        # The text of each template, parameter and tag that was read, so that the fingerprint need not ask again.
        self.texts: dict[str, str] = {}
        self.secret_sources = SecretSources()
        # What the run works out only once, by names such as vars.stage. Each has its "value" or, if that is
        # a secret, the "versions" of the parameters and secrets that it was made from.
        self.settled: dict[str, dict[str, Any]] = {}

    def set(self, name: str, value: Any, secret: bool) -> None:
        if secret:
            SECRETS.add_value(value)
        self.known[name] = (value, secret)

    def given_facts(self) -> Mapping[str, str]:
        """Return facts that replace the machine's own, by names such as host.os. Only a rehearsal has any."""
        return {}

    def may_get_tag(self, key: str) -> bool:
        """Tell whether a missing tag is worth waiting for."""
        return True

    def instead_of(self, lookup: str, arguments: Sequence[str], error: Missing) -> Any:
        """Return the value of a lookup that found nothing and has no default. Only a rehearsal has one."""
        raise error


class Evaluation:
    """Expands one step's values. An `early` one raises NotYet for whatever an earlier step could still change.

    It counts each use of a secret. A value counts as a secret if that count rose while it was worked out.
    """

    def __init__(self, scope: Scope, deadline: Deadline, *, early: bool = False, batch: Batch | None = None) -> None:
        self.item: Item | None = None  # The element of the step's `each` that `item` stands for.
        self.failure: Reason | None = None  # For an `always` step, why the run has failed.
        self.time_left = scope.deadline  # `termination.seconds_left` counts down to this.
        self._scope = scope
        self._deadline = deadline
        self._is_early = early
        self._batch = batch or Batch()
        self._parameters: dict[tuple[str, str], parameters.Value] = {}
        # The vars that are being worked out, outermost first.
        self._var_stack: list[str] = []
        # Within `expand_once`, the versions of the inputs that the value must be made from.
        self._pinned_versions: dict[str, str] | None = None
        self._secret_uses = 0
        # Texts that came beside a secret and were not made from it, as a var's other fields do.
        self._not_derived: set[str] = set()

    def expand(self, value: Any) -> tuple[Any, bool]:
        """Return the value with each Expression worked out, and whether a secret went into it."""
        uses_before = self._secret_uses
        expanded = self._expand(value)
        return expanded, self._secret_uses > uses_before

    def expand_once(self, name: str, raw: Any) -> tuple[Any, bool]:
        """Expand to the same value for the whole run, even if what it was made from changes before a reboot."""
        settled = self._scope.settled.get(name, {})
        if "value" in settled:
            return settled["value"], False

        versions = dict(settled.get("versions", {}))
        outer_versions = self._pinned_versions
        self._pinned_versions = versions
        try:
            value, is_secret = self.expand(raw)
        finally:
            self._pinned_versions = outer_versions

        if value != raw and not self._is_early:
            # What is settled goes to disk, so a secret is kept only as the versions that will make it again.
            if is_secret or SECRETS.is_in(value):
                self._scope.settled.setdefault(name, {"versions": versions})
            else:
                self._scope.settled.setdefault(name, {"value": value})
        return value, is_secret

    def expand_variables(self, env: Mapping[str, Any]) -> dict[str, Any]:
        """Expand the top-level `env`. Like a var, each of its variables is worked out once."""
        expanded = {}
        for name, raw in env.items():
            value, _ = self.expand_once(f"env.{name}", raw)
            expanded[name] = value
        SECRETS.hide_named(expanded)
        return expanded

    def is_secret_variable(self, name: str) -> bool:
        """The variable must be one that `expand_variables` has worked out."""
        return "versions" in self._scope.settled.get(f"env.{name}", {})

    def render(self, text: str, name: str) -> tuple[str, bool]:
        """Return the fetched template expanded, and whether a secret went into it."""
        self._scope.texts[name] = text
        uses_before = self._secret_uses
        rendered = self.evaluate(text, name)
        return rendered, self._secret_uses > uses_before

    def condition(self, when: str) -> bool:
        value = self.evaluate("{{ " + when + " }}")
        if isinstance(value, str):
            raise AgentError(
                "expression_failed",
                'when: it yields text, and even "false" would count as true',
                "compare it with something, or add the filter: | bool",
            )
        return bool(value)

    def values(self, block: type, given: Mapping[str, Any]) -> tuple[dict[str, Any], frozenset[str]]:
        """Return a block's options, expanded and converted, and the keys of those that hold a secret."""
        values = {}
        secret_keys = set()
        for key, raw in given.items():
            value, is_secret = self.expand(raw)
            # What is written out was hidden with the rest of the config.
            if value != raw:
                SECRETS.hide_named(value)
            try:
                values[key] = options_of(block)[key].type.convert(value)
            except Invalid as error:
                raise AgentError("expression_failed", f"{key}: {error}", "check what its expression yields") from None
            if is_secret:
                secret_keys.add(key)

        conflicts = conflicts_in(block, values)
        if conflicts:
            key, message = conflicts[0]
            raise AgentError("expression_failed", f"{key}: {message}")
        return values, frozenset(secret_keys)

    def build(self, block: type[T], given: Mapping[str, Any]) -> tuple[T, frozenset[str]]:
        """Return an instance of the block, and the keys of the options that hold a secret."""
        values, secret_keys = self.values(block, given)
        options = options_of(block)
        attributes = {options[key].attribute: value for key, value in values.items()}
        return block(**attributes), secret_keys

    def evaluate(self, source: str | Template, file_name: str = "") -> Any:
        """Work out one text. Only a fetched template has a `file_name`."""
        # Jinja is slow to load, so a config with no expression never loads it.
        from agent.config import expressions, filters

        uses_at_start = self._secret_uses
        uses_at_last_output = self._secret_uses

        def on_local(value: Any) -> Any:
            # A template's own variable may hold a secret that was read long before.
            if self._secret_uses > uses_at_start and SECRETS.is_in(value):
                self._secret_uses += 1
            return value

        def on_output(value: Any) -> Any:
            nonlocal uses_at_last_output
            # What is made from a secret, as by a filter, is a secret too.
            if self._secret_uses > uses_at_last_output:
                self._note_derived(value, str(source))
                uses_at_last_output = self._secret_uses
            return value

        names: dict[str, Any] = {
            "vars": expressions.Namespace("vars", self.read_var, [*self._scope.declared, *self._scope.known]),
            expressions.OUTPUT_HOOK: on_output,
            expressions.LOCAL_HOOK: on_local,
        }
        for namespace in expressions.FIELDS:
            names[namespace] = expressions.Namespace(namespace, functools.partial(self._fact, namespace))
        for function in expressions.LOOKUPS:
            names[function] = self._lookup_function(function)
        names["exists"] = lambda path: self.path_exists(as_text(filters.as_data(path)))

        # A var is the same for the whole run, so it can see neither the failure nor the item.
        if self._var_stack or not self.has_failure():
            names["failure"] = expressions.NO_FAILURE
        if self.item and not self._var_stack and expressions.mentions(source, "item"):
            names["item"] = self.read_item(self.item)

        try:
            return expressions.evaluate(source, names, file_name)
        except filters.NotJson as error:
            message = f"from_json: {self._describe_text(error.text)} {error.message}"
            if file_name:
                message = f"{file_name}: {message}"
            raise AgentError(error.code, message, "check that value") from None

    # The methods from here to `read_parameter` are where values come from.
    # agent.inputs.names overrides them, to work out names away from a run.

    def read_item(self, item: Item) -> Any:
        if item.is_secret:
            self._secret_uses += 1

        # The item's own text may not name `item`.
        self.item = None
        try:
            value = self._expand(item.value)
        finally:
            self.item = item

        self._note_not_derived(value)
        return value

    def read_var(self, name: str) -> Any:
        """Raise KeyError if there is no such var."""
        if self._is_early and name in self._scope.captured_later:
            raise NotYet

        if name in self._scope.known:
            value, is_secret = self._scope.known[name]
            if is_secret:
                self._secret_uses += 1
        else:
            value, is_secret = self._work_out_var(name)

        if is_secret:
            self._note_not_derived(value)
        return value

    def read_fact(self, namespace: str, name: str) -> Any:
        """Raise KeyError if there is no such fact here."""
        if namespace == "instance":
            return facts.read_instance_fact(self._scope.aws, name, self._deadline)
        if namespace == "host":
            return host_facts()[name]
        if namespace == "failure":
            return self._read_failure(name)
        return facts.read_termination_fact(self._scope.termination, name, self.time_left)

    def has_failure(self) -> bool:
        return self.failure is not None

    def path_exists(self, path: str) -> bool:
        if self._is_early:
            raise NotYet
        if not os.path.isabs(path):
            raise AgentError("expression_failed", f'exists: "{path}" is not an absolute path', "begin it with /")
        return os.path.exists(path)

    def read_imds(self, path: str) -> str:
        path = path.lstrip("/").removeprefix("latest/").removeprefix("meta-data/")
        full_path = path if path.startswith(("dynamic/", "user-data")) else f"meta-data/{path}"
        body = self._scope.aws.imds.get(full_path, self._deadline.at_most(bounds.IMDS))
        if body is None:
            raise Missing("not_found", f"IMDS has no {path}", "check the path, or add default=")

        text = body.decode("utf-8", "surrogateescape")
        if "security-credentials/" in path.rstrip("/"):
            self._note_secret(text)
        return text

    def read_tag(self, key: str, has_default: bool) -> str:
        wait = self.tag_wait(key, has_default)
        value = facts.read_tag(self._scope.aws, key, self._deadline, wait=wait, has_default=has_default)
        self._scope.texts[f"tag:{key}"] = value
        return value

    def tag_wait(self, key: str, has_default: bool) -> Deadline:
        """Return the time until which a missing tag is waited for."""
        if not self._scope.may_get_tag(key):
            return self._deadline.at_most(0)
        if has_default:
            # All such lookups share one wait, and it must not be what makes a step time out.
            return self._scope.tags_due.at_most(self._deadline.remaining() * _SHARE_OF_TIME_FOR_TAGS)
        return self._deadline.at_most(facts.LATE_TAG_SECONDS)

    def read_parameter(self, kind: str, name: str, read: ParameterReader, key: str | None = None) -> str:
        """Return the text of a parameter or a secret. `key` is the only field of it that will be used."""
        input_name = f"{kind}:{name}"
        pinned_versions = {} if self._pinned_versions is None else self._pinned_versions
        try:
            if pinned_versions.get(input_name) == ABSENT:
                raise Missing("not_found", f"{input_name} did not exist when this value was first worked out")
            value = self._read_current_version(kind, name, read)
        except Missing:
            self._scope.inputs[input_name] = ABSENT
            pinned_versions.setdefault(input_name, ABSENT)
            raise

        pinned_version = pinned_versions.setdefault(input_name, value.version)
        if pinned_version != value.version:
            value = self._read_earlier_version(kind, name, pinned_version) or value

        self._scope.inputs[input_name] = value.version
        self._scope.texts[input_name] = value.text
        if value.secret:
            self._note_secret(value.text, key)
            used_keys = None if key is None else [key]
            self._scope.secret_sources.note(kind, name, [value.version], used_keys)
        return value.text

    def _expand(self, value: Any) -> Any:
        if isinstance(value, Expression):
            return self.evaluate(str(value))
        if isinstance(value, dict):
            return {key: self._expand(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self._expand(item) for item in value]
        return value

    def _work_out_var(self, name: str) -> tuple[Any, bool]:
        if name in self._var_stack:
            start = self._var_stack.index(name)
            cycle = " -> ".join([*self._var_stack[start:], name])
            raise AgentError("expression_failed", f"vars refer to each other in a cycle: {cycle}", "give one a value")

        raw = self._scope.declared[name]
        self._var_stack.append(name)
        try:
            result = self.expand_once(f"vars.{name}", raw)
        finally:
            self._var_stack.pop()

        if self._is_early:
            return result
        # A step that runs beside this one may have got there first, and then its value stands.
        return self._scope.known.setdefault(name, result)

    def _fact(self, namespace: str, name: str) -> Any:
        given_facts = self._scope.given_facts()
        full_name = f"{namespace}.{name}"
        if full_name in given_facts:
            return typed_fact(name, given_facts[full_name])
        return self.read_fact(namespace, name)

    def _read_failure(self, name: str) -> str:
        if not self.failure:
            raise KeyError(name)
        fields = {"step": self.failure.step or "", "code": self.failure.code, "message": self.failure.message}
        # It is masked again, as a later step may have looked up a secret that the message holds.
        return SECRETS.mask(fields[name])

    def _lookup_function(self, function: str) -> Callable[..., Any]:
        """Return imds(), tag(), ssm() or secret() as an expression calls it, with `default=`."""

        def lookup(*arguments: Any, default: Any = _NO_DEFAULT, **keywords: Any) -> Any:
            if self._is_early:
                raise NotYet

            has_default = default is not _NO_DEFAULT
            readers: dict[str, Callable[..., Any]] = {
                "imds": self.read_imds,
                "tag": functools.partial(self.read_tag, has_default=has_default),
                "ssm": self._read_ssm,
                "secret": self._read_secret,
            }
            texts = [str(argument) for argument in arguments]
            try:
                return readers[function](*texts, **keywords)
            except Missing as error:
                if has_default:
                    return default
                texts += [str(value) for value in keywords.values()]
                return self._scope.instead_of(function, texts, error)

        return lookup

    def _read_ssm(self, name: str) -> str:
        return self.read_parameter("ssm", name, self._batch.read)

    def _read_secret(self, name: str, key: str | None = None) -> Any:
        text = self.read_parameter("secret", name, parameters.read_secret, key)
        if key is None:
            return text
        try:
            return dict(json.loads(text))[key]
        except (ValueError, TypeError):
            raise AgentError("lookup_failed", f"secret {name} is not a JSON object", "leave out the key") from None
        except KeyError:
            raise Missing("not_found", f'secret {name} has no key "{key}"', "check the key, or add default=") from None

    def _read_current_version(self, kind: str, name: str, read: ParameterReader) -> parameters.Value:
        """It is read once a step, and not once a run, as an earlier step may have written it."""
        if (kind, name) not in self._parameters:
            self._parameters[kind, name] = read(self._scope.aws, name, self._deadline)
        return self._parameters[kind, name]

    def _read_earlier_version(self, kind: str, name: str, version: str) -> parameters.Value | None:
        """Return None if it is withdrawn: the launch is then better off with today's value than with none."""
        try:
            return parameters.read_version(self._scope.aws, kind, name, version, self._deadline)
        except Transient:
            raise
        except AgentError as error:
            self._deadline.check()
            log.warning("value_changed", input=f"{kind}:{name}", error=error.message)
            return None

    def _describe_text(self, text: str) -> str:
        """Name a text for an error: by where it came from if that is known, and never by quoting a secret."""
        texts_by_name = {f"vars.{name}": value for name, (value, _) in self._scope.known.items()}
        texts_by_name.update(self._scope.texts)
        for name, value in texts_by_name.items():
            if value == text:
                return name

        if self._secret_uses:
            return "a value that was made from a secret"
        return f'"{shorten(SECRETS.mask(text), _LONGEST_QUOTE)}"'

    def _note_secret(self, text: str, key: str | None = None) -> None:
        self._secret_uses += 1
        if key is None:
            SECRETS.add_document(text)
        else:
            mask_keys(text, [key])

    def _note_derived(self, value: Any, source: str) -> None:
        """Mask a value that was made from a secret. What the expression writes out, such as a default, was not."""
        derived = [text for text in texts_in(value) if text not in self._not_derived and text not in source]
        if not all(SECRETS.is_in(text) for text in derived):
            self._scope.secret_sources.has_derived = True
        SECRETS.add_pieces(derived)

    def _note_not_derived(self, value: Any) -> None:
        """Whatever is secret in this value is masked already, so the rest of it need not be."""
        self._not_derived.update(texts_in(value))
