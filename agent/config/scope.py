"""The values that expressions can see, each looked up when it is first needed."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Callable, TypeVar

from agent.aws import parameters
from agent.aws.connection import Aws
from agent.aws.instance import INSTANCE_FACTS, read_notice
from agent.aws.known_secrets import SecretSources, mask_keys
from agent.aws.tags import GROUP_TAG, look_for_tag, may_be_on_their_way, read_imds_tags
from agent.config.batching import Batch
from agent.config.plan import Item
from agent.deadline import Deadline
from agent.errors import AgentError, Missing, Transient, suggestion
from agent.host.facts import host_facts, typed_fact
from agent.logs import log
from agent.promise import bounds
from agent.redaction import SECRETS
from agent.redaction.forms import texts_in
from agent.retry import retry
from agent.steps.options import Expression, Invalid, options_of
from agent.terminal import shorten

if TYPE_CHECKING:
    from jinja2.nodes import Template

LATE_TAG_SECONDS = 20
ABSENT = "absent"  # in place of a version
_NO_DEFAULT: Any = object()
T = TypeVar("T")


class NotYet(AgentError):
    """The value cannot be known before its step's turn."""

    def __init__(self) -> None:
        super().__init__("expression_failed", "not known yet")


class Scope:
    """One run's values."""

    def __init__(
        self,
        aws: Aws,
        overrides: Mapping[str, str],
        deadline: Deadline,
        termination: Mapping[str, Any] | None = None,
    ) -> None:
        self.aws, self.deadline, self.termination = aws, deadline, termination
        self.tags_due = deadline.at_most(LATE_TAG_SECONDS)
        self.declared: Mapping[str, Any] = {}
        self.known: dict[str, tuple[Any, bool]] = {name: (text, False) for name, text in overrides.items()}
        self.overridden = frozenset(overrides)
        self.captured_later: frozenset[str] = frozenset()
        self.inputs: dict[str, str] = {}  # the version of each thing that was read from AWS
        self.texts: dict[str, str] = {}  # of the templates, parameters and tags, so that the fingerprint need not ask
        self.secret_sources = SecretSources()
        # What the run works out only once, by names such as vars.stage. Each has its "value" or, if that is
        # a secret, the "versions" of the parameters and secrets that it was made from.
        self.settled: dict[str, dict[str, Any]] = {}

    def set(self, name: str, value: Any, secret: bool) -> None:
        if secret:
            SECRETS.add_value(value)
        self.known[name] = value, secret

    def given_facts(self) -> Mapping[str, str]:
        """In place of the machine's own, by names such as host.os. Only a rehearsal has any."""
        return {}

    def may_get_tag(self, key: str) -> bool:
        """Whether a missing tag is worth waiting for."""
        return True

    def instead_of(self, lookup: str, arguments: Sequence[str], error: Missing) -> Any:
        """The value of a lookup that found nothing and has no default. Only a rehearsal has one."""
        raise error


class Evaluation:
    """Expands one step's values. An `early` one raises NotYet for whatever an earlier step could still change."""

    def __init__(self, scope: Scope, deadline: Deadline, *, early: bool = False, batch: Batch | None = None) -> None:
        self._scope, self._deadline, self._early = scope, deadline, early
        self._batch = batch or Batch()
        self._secrets_seen = 0
        self._open_vars: list[str] = []
        self.item: Item | None = None  # of the step's `each`
        self._read: dict[tuple[str, str], parameters.Value] = {}
        self._versions: dict[str, str] | None = None  # those that the value which is being settled must be made from
        self._not_derived: set[str] = set()  # texts that came beside a secret, as a var's other fields do

    def expand(self, value: Any) -> tuple[Any, bool]:
        """The value with each Expression worked out, and whether a secret went into it."""
        before = self._secrets_seen
        return self._expanded(value), self._secrets_seen > before

    def expand_once(self, name: str, raw: Any) -> tuple[Any, bool]:
        """The same for the whole run, even if what it was made from changes before a reboot."""
        settled = self._scope.settled.get(name, {})
        if "value" in settled:
            return settled["value"], False
        outer_versions = self._versions
        versions = self._versions = dict(settled.get("versions", {}))
        try:
            value, is_secret = self.expand(raw)
        finally:
            self._versions = outer_versions
        if value != raw and not self._early:
            may_be_stored = not (is_secret or SECRETS.is_in(value))
            self._scope.settled.setdefault(name, {"value": value} if may_be_stored else {"versions": versions})
        return value, is_secret

    def expand_variables(self, env: Mapping[str, Any]) -> dict[str, Any]:
        """The top-level `env`. Like a var, each of its variables is worked out once."""
        expanded = {name: self.expand_once(f"env.{name}", raw)[0] for name, raw in env.items()}
        SECRETS.hide_named(expanded)
        return expanded

    def is_secret_variable(self, name: str) -> bool:
        """For one that `expand_variables` has worked out."""
        return "versions" in self._scope.settled.get(f"env.{name}", {})

    def render(self, text: str, name: str) -> tuple[str, bool]:
        before, self._scope.texts[name] = self._secrets_seen, text
        return self._evaluate(text, name), self._secrets_seen > before

    def condition(self, when: str) -> bool:
        value = self._evaluate("{{ " + when + " }}")
        if isinstance(value, str):
            raise AgentError(
                "expression_failed",
                'when: it yields text, and even "false" would count as true',
                "compare it with something, or add the filter: | bool",
            )
        return bool(value)

    def values(self, block: type, given: Mapping[str, Any]) -> tuple[dict[str, Any], frozenset[str]]:
        """A block's options, expanded and converted, and the keys of those that hold a secret."""
        values, secret_keys = {}, set()
        for key, raw in given.items():
            value, secret = self.expand(raw)
            if value != raw:  # what is written out was hidden with the rest of the config
                SECRETS.hide_named(value)
            try:
                values[key] = options_of(block)[key].type.convert(value)
            except Invalid as error:
                raise AgentError("expression_failed", f"{key}: {error}", "check what its expression yields") from None
            if secret:
                secret_keys.add(key)
        for key, message in getattr(block, "conflicts", lambda _: ())(values):
            raise AgentError("expression_failed", f"{key}: {message}")
        return values, frozenset(secret_keys)

    def build(self, block: type[T], given: Mapping[str, Any]) -> tuple[T, frozenset[str]]:
        values, secret_keys = self.values(block, given)
        return block(**{options_of(block)[key].attribute: value for key, value in values.items()}), secret_keys

    def _expanded(self, value: Any) -> Any:
        if isinstance(value, Expression):
            return self._evaluate(str(value))
        if isinstance(value, dict):
            return {key: self._expanded(item) for key, item in value.items()}
        return [self._expanded(item) for item in value] if isinstance(value, (list, tuple)) else value

    def _evaluate(self, text: str | Template, template: str = "") -> Any:
        from agent.config import expressions

        at_first = seen = self._secrets_seen

        def recalled(value: Any) -> Any:
            """A template's own variable may hold a secret that was read long before."""
            if self._secrets_seen > at_first and SECRETS.is_in(value):
                self._secrets_seen += 1
            return value

        def printed(value: Any) -> Any:
            nonlocal seen
            if self._secrets_seen > seen:  # made from a secret, as by a filter, so it is one too
                self._note_derived(value, str(text))
                seen = self._secrets_seen
            return value

        names: dict[str, Any] = {
            "instance": _Fields("instance", self._fact("instance", self._instance_fact)),
            "host": _Fields("host", self._fact("host", self._host_fact)),
            "termination": _Fields("termination", self._fact("termination", self._termination_fact)),
            "vars": _Fields("vars", self._var, [*self._scope.declared, *self._scope.known]),
            **{name: self._lookup(getattr(self, f"_{name}")) for name in expressions.LOOKUPS},
            expressions.WATCHER: printed,
            expressions.LOCAL_WATCHER: recalled,
        }
        if self.item and not self._open_vars and expressions.mentions(text, "item"):
            names["item"] = self._item(self.item)
        try:
            return expressions.evaluate(text, names, template)
        except expressions.NotJson as error:
            scope = self._scope
            known = {**{f"vars.{name}": value for name, (value, _) in scope.known.items()}, **scope.texts}
            name = next((name for name, value in known.items() if value == error.text), "")
            quoted = f'"{shorten(SECRETS.mask(error.text), 40)}"'
            what = name or ("a value that was made from a secret" if self._secrets_seen else quoted)
            where = f"{template}: " if template else ""
            raise AgentError(error.code, f"{where}from_json: {what} {error.message}", "check that value") from None

    def _note_derived(self, value: Any, source: str) -> None:
        """What the expression writes out, such as a default, was not made from a secret."""
        derived = [text for text in texts_in(value) if text not in self._not_derived and text not in source]
        if not all(map(SECRETS.is_in, derived)):
            self._scope.secret_sources.has_derived = True
        SECRETS.add_pieces(derived)

    def _beside_secret(self, value: Any) -> Any:
        """Whatever in it is secret has been noted already."""
        self._not_derived.update(texts_in(value))
        return value

    def _item(self, item: Item) -> Any:
        self._secrets_seen += item.is_secret
        self.item = None  # its own text may not name it
        try:
            return self._beside_secret(self._expanded(item.value))
        finally:
            self.item = item

    def _var(self, name: str) -> Any:
        scope = self._scope
        if self._early and name in scope.captured_later:
            raise NotYet
        if name in scope.known:
            value, secret = scope.known[name]
            self._secrets_seen += secret
            return self._beside_secret(value) if secret else value
        if name in self._open_vars:
            cycle = " -> ".join([*self._open_vars[self._open_vars.index(name) :], name])
            raise AgentError("expression_failed", f"vars refer to each other in a cycle: {cycle}", "give one a value")
        declared = scope.declared[name]
        self._open_vars.append(name)
        try:
            value, secret = self.expand_once(f"vars.{name}", declared)
        finally:
            self._open_vars.pop()
        if not self._early:
            value, secret = scope.known.setdefault(name, (value, secret))
        return self._beside_secret(value) if secret else value

    def _fact(self, namespace: str, read: Callable[[str], Any]) -> Callable[[str], Any]:
        given = self._scope.given_facts()
        return lambda name: typed_fact(name, given[key]) if (key := f"{namespace}.{name}") in given else read(name)

    def _group(self) -> str:
        """From its tag, else from the group itself. Either can be late; IMDS's target shows that one is coming."""
        aws, deadline = self._scope.aws, self._deadline
        waiting = deadline.at_most(LATE_TAG_SECONDS)

        def look() -> str:
            if tags := read_imds_tags(aws, [GROUP_TAG], deadline):
                return tags[GROUP_TAG]
            request = {"region": aws.own_region(deadline), "InstanceIds": [aws.instance.identity(deadline).id]}
            reply = aws.call_patiently("autoscaling", "describe_auto_scaling_instances", deadline, **request)
            for entry in reply.get("AutoScalingInstances", []):
                return str(entry["AutoScalingGroupName"])
            if waiting.stopped() or not read_notice(aws.imds, deadline.at_most(bounds.IMDS), with_spot=False)[0]:
                raise KeyError("group")
            raise Transient("not_found", "the group does not list this instance yet")

        return retry(look, deadline.at_most(bounds.IMDS), longest=2)

    def _instance_fact(self, name: str) -> str:
        if name == "group":
            return self._group()
        facts = self._scope.aws.instance.identity(self._deadline.at_most(bounds.IMDS)).facts()
        if name in facts or name not in INSTANCE_FACTS or not INSTANCE_FACTS[name].startswith("/"):
            return facts[name]
        found = self._scope.aws.imds.text(INSTANCE_FACTS[name][1:], self._deadline.at_most(bounds.IMDS))
        if found is None:
            raise KeyError(name)
        # With several domains in the DHCP options, IMDS gives them all after the name.
        return found.partition(" ")[0] if name == "hostname" else found

    def _host_fact(self, name: str) -> Any:
        return host_facts()[name]

    def _termination_fact(self, name: str) -> Any:
        termination = self._scope.termination or {}
        if name == "seconds_left":
            cut_off = termination["until"] - time.time() if termination["until"] else math.inf
            return max(0, int(min(self._scope.deadline.remaining(), cut_off)))
        return {"cause": termination["cause"]}[name]

    def _lookup(self, read: Callable[..., Any]) -> Callable[..., Any]:
        def lookup(*arguments: Any, default: Any = _NO_DEFAULT, **named: Any) -> Any:
            if self._early:
                raise NotYet
            for_tag = {"has_default": default is not _NO_DEFAULT} if read == self._tag else {}
            try:
                return read(*map(str, arguments), **named, **for_tag)
            except Missing as error:
                if default is _NO_DEFAULT:
                    return self._scope.instead_of(read.__name__[1:], [*map(str, (*arguments, *named.values()))], error)
                return default

        return lookup

    def _imds(self, path: str) -> str:
        path = path.lstrip("/").removeprefix("latest/").removeprefix("meta-data/")
        whole = path if path.startswith(("dynamic/", "user-data")) else f"meta-data/{path}"
        body = self._scope.aws.imds.get(whole, self._deadline.at_most(bounds.IMDS))
        if body is None:
            raise Missing("not_found", f"IMDS has no {path}", "check the path, or add default=")
        text = body.decode("utf-8", "surrogateescape")
        if "security-credentials/" in path.rstrip("/"):
            self._note_secret(text)
        return text

    def _tag(self, key: str, has_default: bool) -> str:
        aws = self._scope.aws
        waiting = self._wait_for_tag(key, has_default)
        absent = (
            f'the instance has no tag "{key}"',
            "set it in the launch template or the group, or add default=",
        )

        def look() -> str:
            tags = look_for_tag(aws, key, self._deadline)
            if key in tags.wanted:
                self._scope.texts[f"tag:{key}"] = tags.wanted[key]
                return tags.wanted[key]
            if waiting.stopped():
                raise Missing("not_found", *absent)
            if has_default and not may_be_on_their_way(aws, tags, self._deadline.at_most(bounds.IMDS)):
                raise Missing("not_found", *absent)
            raise Transient("not_found", *absent)

        return retry(look, self._deadline.at_most(bounds.IMDS), longest=2)

    def _wait_for_tag(self, key: str, has_default: bool) -> Deadline:
        if not self._scope.may_get_tag(key):
            return self._deadline.at_most(0)
        if has_default:  # all such lookups share one wait, and it must not be what makes a step time out
            return self._scope.tags_due.at_most(self._deadline.remaining() / 4)
        return self._deadline.at_most(LATE_TAG_SECONDS)

    def _ssm(self, name: str) -> str:
        return self._parameter("ssm", name, self._batch.read)

    def _secret(self, name: str, key: str | None = None) -> Any:
        text = self._parameter("secret", name, parameters.read_secret, key)
        if key is None:
            return text
        try:
            return dict(json.loads(text))[key]
        except (ValueError, TypeError):
            raise AgentError("lookup_failed", f"secret {name} is not a JSON object", "leave out the key") from None
        except KeyError:
            raise Missing("not_found", f'secret {name} has no key "{key}"', "check the key, or add default=") from None

    def _parameter(
        self, kind: str, name: str, read: Callable[[Aws, str, Deadline], parameters.Value], key: str | None = None
    ) -> str:
        """Read once a step, not once a run: an earlier step may have written it."""
        input_name = f"{kind}:{name}"
        versions = {} if self._versions is None else self._versions
        try:
            if versions.get(input_name) == ABSENT:
                raise Missing("not_found", f"{input_name} did not exist when this value was first worked out")
            if (kind, name) not in self._read:
                self._read[kind, name] = read(self._scope.aws, name, self._deadline)
        except Missing:
            self._scope.inputs[input_name] = ABSENT
            versions.setdefault(input_name, ABSENT)
            raise
        value = self._read[kind, name]
        wanted = versions.setdefault(input_name, value.version)
        if wanted != value.version:
            value = self._earlier_version(kind, name, wanted) or value
        self._scope.inputs[input_name] = value.version
        self._scope.texts[input_name] = value.text
        if value.secret:
            self._note_secret(value.text, key)
            self._scope.secret_sources.note(kind, name, [value.version], None if key is None else [key])
        return value.text

    def _earlier_version(self, kind: str, name: str, version: str) -> parameters.Value | None:
        """None if it is withdrawn: the launch is then better off with today's value than with none."""
        try:
            return parameters.read_version(self._scope.aws, kind, name, version, self._deadline)
        except Transient:
            raise
        except AgentError as error:
            self._deadline.check()
            log.warning("value_changed", input=f"{kind}:{name}", error=error.message)
            return None

    def _note_secret(self, text: str, key: str | None = None) -> None:
        self._secrets_seen += 1
        if key is None:
            SECRETS.add_document(text)
        else:
            mask_keys(text, [key])


class _Fields:
    """`name.field`, worked out on use. It has no public attribute that could shadow a field."""

    def __init__(self, name: str, read: Callable[[str], Any], fields: list[str] | None = None) -> None:
        self._name, self._read, self._fields = name, read, fields or []

    def __getitem__(self, field: str) -> Any:
        import jinja2

        try:
            return self._read(field)
        except KeyError:
            advice = suggestion(str(field), self._fields)
            return jinja2.StrictUndefined(f"{self._name}.{field} is not defined here; {advice}".rstrip("; "))

    def __contains__(self, field: str) -> bool:
        return field in self._fields

    __iter__ = None
