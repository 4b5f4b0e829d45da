"""The one walk over a plan that lists all that it names: in every section and branch, whatever `when` says."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from agent.aws import s3
from agent.aws.download import download_small
from agent.aws.s3_names import Location, Object, is_prefix
from agent.config.blocks import is_expression
from agent.config.plan import Step
from agent.errors import AgentError, Missing
from agent.inputs.configs import Config
from agent.inputs.names import ANY, Names, Unknown
from agent.redaction import SECRETS, public_url
from agent.steps.options import BOOLEAN, LARGEST_TEMPLATE, Expression, Invalid, as_text

if TYPE_CHECKING:
    from agent.inputs.lookups import Lookup

OBJECT, PREFIX, WEB, PARAMETER, SECRET, TAG = "object", "prefix", "web", "ssm", "secret", "tag"
ABSENT = "absent"


class Input(NamedTuple):
    kind: str
    name: str
    optional: bool = False  # then S3's 403 may mean that it is absent, as it may to the step

    @property
    def key(self) -> str:
        """As a run notes it."""
        return public_url(self.name) if self.kind in (OBJECT, PREFIX, WEB) else f"{self.kind}:{self.name}"


class Gap(NamedTuple):
    """Something that could not be named, or looked at."""

    where: str
    error: AgentError

    def __str__(self) -> str:
        return SECRETS.mask("; ".join(filter(None, (f"{self.where}: {self.error.message}", self.error.hint))))


class Survey:
    """With `patterns`, a name that is only partly known holds ANY, instead of leaving a gap."""

    def __init__(self, config: Config, names: Names, *, patterns: bool = False) -> None:
        self.inputs: dict[Input, str] = {}  # each with the first place that names it
        self.gaps: list[Gap] = []
        self.instance_values: set[str] = set()  # those that the config uses, and that differ between instances
        self._names, self._scope, self._patterns = names, names.scope, patterns
        self._step: Step | None = None
        steps = [step for section in config.plan.sections.values() for step in section]
        self._scope.captured_later = frozenset(name for step in steps for name in step.captures())
        self._settings(config)
        for self._step in steps:
            self._walk_step(self._step)
        names.item = None

    def _settings(self, config: Config) -> None:
        for parent, _, item in (key.partition("\n") for key in config.documents):
            if is_expression(item):
                self._expressions(Expression(item), f"{public_url(parent)}: include")
        for key, value in config.plan.settings.items():
            if key != "vars":
                self._expressions(value, key)
        for name, value in self._scope.declared.items():
            if name not in self._scope.overridden:
                self._expressions(value, f"vars.{name}")

    def _walk_step(self, step: Step) -> None:
        where = str(step.position)
        condition = [Expression("{{ " + step.when + " }}")] if step.when else []
        self._names.item = None
        self._expressions([step.each, step.item and step.item.value], where)
        self._names.turn_to(step)
        self._expressions([*condition, dict(step.controls), dict(step.options)], where)
        if step.kind != "fetch":
            return
        with self._noting(where):
            source = step.options["fetch"]
            optional, template = (self._may_be_true(step.options.get(key, False)) for key in ("optional", "template"))
            for url in self._names.patterns_in(source) if self._patterns else [as_text(self._names.expand(source)[0])]:
                if not url.startswith(("s3://", "https://", "http://")):
                    self._names.expand(source)  # to say which part is not known
                    raise AgentError("expression_failed", "fetch: the source is not a URL")
                kind = WEB if url.startswith("http") else PREFIX if is_prefix(url) else OBJECT
                found = Input(kind, url, optional)
                SECRETS.add_url(url)
                # A web server's validators can differ from one edge to the next. The pin says more, and is in the plan.
                if not (kind == WEB and "sha256" in step.options):
                    self.inputs.setdefault(found, where)
                if template and ANY in url:
                    self._refuse_unread_template(source)
                for name, text in self._templates(found) if template else ():
                    self._template(text, name, fetched=True)

    def _refuse_unread_template(self, source: Any) -> None:
        try:
            self._names.expand(source)
        except Unknown as error:
            raise AgentError(error.code, f"the template's own lookups, as {error.message}", error.hint) from None

    def _may_be_true(self, value: Any) -> bool:
        try:
            return bool(BOOLEAN.convert(self._names.expand(value)[0]))
        except (Unknown, Invalid):
            return True

    def _templates(self, source: Input) -> Iterator[tuple[str, str]]:
        """Those that a run has just expanded are not read again."""
        scope = self._scope
        urls: Sequence[str | Object] = [source.name]
        if scope.inputs.get(source.key) == ABSENT:
            return
        try:
            if source.kind == PREFIX:
                urls = [url for url in scope.texts if url.startswith(source.name) and source.key in scope.inputs]
            if not urls:
                prefix = Location.parse(source.name)
                objects = s3.list_objects(scope.aws, prefix, scope.deadline)
                urls = [Object(prefix.bucket, key) for key in objects]
                scope.inputs.setdefault(source.key, s3.listing_version(objects) if objects else ABSENT)
            for url in urls:
                if (name := public_url(str(url))) not in scope.texts:
                    data, version = download_small(scope.aws, url, LARGEST_TEMPLATE, scope.deadline)
                    if len(data) > LARGEST_TEMPLATE:
                        raise AgentError("step_failed", f"{name} is over 4 MiB", "leave out template: true")
                    scope.inputs.setdefault(name, version)
                    scope.texts[name] = data.decode("utf-8", "surrogateescape")
                yield name, scope.texts[name]
        except AgentError as error:
            # A policy is for the template that will be there one day, so its absence is a gap.
            may_be_absent = source.optional or (isinstance(error, Missing) and not self._patterns)
            if not (may_be_absent and s3.is_absent(scope.aws, source.name, error, scope.deadline)):
                raise

    def _expressions(self, value: Any, where: str) -> None:
        if isinstance(value, Expression):
            self._template(str(value), where, fetched=False)
        elif isinstance(value, (dict, list, tuple)):
            for item in value.values() if isinstance(value, dict) else value:
                self._expressions(item, where)

    def _template(self, text: str, where: str, fetched: bool) -> None:
        from agent.config.expressions import parse
        from agent.inputs.lookups import facts_in, lookups_in

        try:
            tree = parse(text, fetched)
            lookups = list(lookups_in(tree))
        except Exception as error:  # whatever the parser makes of a fetched file
            self.gaps.append(Gap(where, AgentError("expression_failed", f"not a valid template: {error}")))
            return
        self.instance_values.update(facts_in(tree))
        for lookup in lookups:
            place = f"{where}:{lookup.line}" if fetched else where
            if lookup.function in (PARAMETER, SECRET):
                with self._noting(place):
                    for name in self._names_of(lookup):
                        self.inputs.setdefault(Input(lookup.function, name), place)
                continue
            key = getattr(lookup.name, "value", ANY)
            self.instance_values.add(f"{lookup.function}({'...' if key == ANY else repr(key)})")
            if lookup.function == TAG:
                self.inputs.setdefault(Input(TAG, str(key)), place)

    def _names_of(self, lookup: Lookup) -> list[str]:
        if lookup.name is None:
            problem = f"the name that {lookup.function}() gets shows only when the template runs"
            raise AgentError("input_unknown", problem, f"call {lookup.function}() itself, outside any macro")
        try:
            find = self._names.patterns_of if self._patterns else self._names.values_of
            names = find(lookup.name, lookup.frames)
            if any(not name.strip(ANY + "/") and ANY in name for name in names):
                self._names.values_of(lookup.name, lookup.frames)  # to say which part is not known
            return names
        except Unknown:
            raise
        except AgentError:  # as with `ssm(vars.x) if vars.x is defined`
            return self._names.values_of(lookup.name, lookup.frames, conditions=True)

    @contextlib.contextmanager
    def _noting(self, where: str) -> Iterator[None]:
        """A name that cannot be made at all is no gap in a step that is not run."""
        try:
            yield
        except AgentError as error:
            if error.code != "expression_failed" or not self._is_skipped():
                self.gaps.append(Gap(where, error))

    def _is_skipped(self) -> bool:
        with contextlib.suppress(AgentError):
            return bool(self._step and self._step.when) and not self._names.condition(self._step.when)  # type: ignore[union-attr]
        return False
