"""Walks a plan and lists all the inputs that it names: in every section and branch, whatever `when` says."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from agent.aws import s3
from agent.aws.download import download_small
from agent.aws.s3_names import Location, Object, is_prefix
from agent.config.blocks import is_expression
from agent.config.plan import Step, expressions_in
from agent.config.scope import ABSENT as ABSENT
from agent.errors import AgentError, Missing
from agent.inputs.configs import Config
from agent.inputs.names import ANY, Names, Unknown
from agent.redaction import SECRETS, public_url
from agent.steps.options import BOOLEAN, LARGEST_TEMPLATE, Expression, Invalid, as_text

if TYPE_CHECKING:
    from agent.inputs.lookups import Lookup
    from agent.inputs.template_names import TemplateNames

# These are the kinds of input. The last three are also the names of the functions that read them.
OBJECT = "object"
PREFIX = "prefix"
WEB = "web"
PARAMETER = "ssm"
SECRET = "secret"
TAG = "tag"


class Input(NamedTuple):
    kind: str
    name: str
    optional: bool = False  # For an optional input, S3's 403 may mean that it is absent, as it may to the step.

    @property
    def key(self) -> str:
        """The name under which a run notes this input's version."""
        if self.kind in (OBJECT, PREFIX, WEB):
            return public_url(self.name)
        return f"{self.kind}:{self.name}"


class Gap(NamedTuple):
    """An input whose name could not be worked out, or whose version could not be read."""

    where: str
    error: AgentError

    def __str__(self) -> str:
        text = f"{self.where}: {self.error.message}"
        if self.error.hint:
            text += f"; {self.error.hint}"
        return SECRETS.mask(text)


class Survey:
    """With `patterns`, a name that is only partly known holds ANY, instead of leaving a gap."""

    def __init__(self, config: Config, names: Names, *, patterns: bool = False) -> None:
        self.inputs: dict[Input, str] = {}  # Each input, with the first place that names it.
        self.gaps: list[Gap] = []
        self.instance_values: set[str] = set()  # The values that the config uses and that differ between instances.
        self._names = names
        self._scope = names.scope
        self._allows_patterns = patterns
        self._current_step: Step | None = None

        captures: set[str] = set()
        for step in config.plan.all_steps():
            captures.update(step.captures())
        self._scope.captured_later = frozenset(captures)

        self._walk_settings(config)
        for step in config.plan.all_steps():
            self._walk_step(step)
        names.item = None

    def _walk_settings(self, config: Config) -> None:
        for key in config.documents:
            parent, _, item = key.partition("\n")
            if is_expression(item):
                self._walk_value(Expression(item), f"{public_url(parent)}: include")

        for key, value in config.plan.settings.items():
            if key != "vars":
                self._walk_value(value, key)

        for name, value in self._scope.declared.items():
            if name not in self._scope.overridden:
                self._walk_value(value, f"vars.{name}")

    def _walk_step(self, step: Step) -> None:
        self._current_step = step
        where = str(step.position)

        # The list and its items cannot see `item`. The rest of the step can.
        self._names.item = None
        self._walk_value(step.each, where)
        if step.item:
            self._walk_value(step.item.value, where)
        self._names.turn_to(step)

        if step.when:
            self._walk_value(Expression("{{ " + step.when + " }}"), where)
        self._walk_value(dict(step.controls), where)
        self._walk_value(dict(step.options), where)

        if step.kind == "fetch":
            with self._errors_as_gaps(where):
                self._walk_fetch(step, where)

    def _walk_fetch(self, step: Step, where: str) -> None:
        source = step.options["fetch"]
        is_optional = self._may_be_true(step.options.get("optional", False))
        is_template = self._may_be_true(step.options.get("template", False))

        for url in self._urls_of(source):
            if not url.startswith(("s3://", "https://", "http://")):
                # If a part of the source is not known, this raises an error that says which.
                self._names.expand(source)
                raise AgentError("expression_failed", "fetch: the source is not a URL")

            fetched = Input(_kind_of_url(url), url, is_optional)
            SECRETS.add_url(url)
            # A web server's validators can differ from one edge to the next. The pin says more, and is in the plan.
            is_pinned = fetched.kind == WEB and "sha256" in step.options
            if not is_pinned:
                self.inputs.setdefault(fetched, where)

            if is_template:
                if ANY in url:
                    self._refuse_unknown_template(source)
                for name, text in self._templates_at(fetched):
                    self._walk_template(text, name, is_file=True)

    def _urls_of(self, source: Any) -> list[str]:
        if self._allows_patterns:
            return self._template_names().patterns_in(source)
        return [as_text(self._names.value_of(source))]

    def _refuse_unknown_template(self, source: Any) -> None:
        """A template whose name is not known cannot be read, so its own lookups are a gap."""
        try:
            self._names.expand(source)
        except Unknown as error:
            raise AgentError(error.code, f"the template's own lookups, as {error.message}", error.hint) from None

    def _may_be_true(self, value: Any) -> bool:
        try:
            return bool(BOOLEAN.convert(self._names.value_of(value)))
        except (Unknown, Invalid):
            return True

    def _templates_at(self, source: Input) -> Iterator[tuple[str, str]]:
        """Yield the name and the text of each template. Those that a run has just expanded are not read again."""
        scope = self._scope
        if scope.inputs.get(source.key) == ABSENT:
            return

        try:
            for url in self._template_urls(source):
                name = public_url(str(url))
                if name not in scope.texts:
                    self._download_template(url, name)
                yield name, scope.texts[name]
        except AgentError as error:
            # Patterns are for a policy, which must cover the template that will be there one day.
            # So for a policy, the absence of a required template is a gap.
            is_excused = isinstance(error, Missing) and not self._allows_patterns
            if not source.optional and not is_excused:
                raise
            if not s3.is_absent(scope.aws, source.name, error, scope.deadline):
                raise

    def _template_urls(self, source: Input) -> Sequence[str | Object]:
        if source.kind != PREFIX:
            return [source.name]

        scope = self._scope
        if source.key in scope.inputs:
            already_read = [url for url in scope.texts if url.startswith(source.name)]
            if already_read:
                return already_read

        prefix = Location.parse(source.name)
        objects = s3.list_objects(scope.aws, prefix, scope.deadline)
        version = s3.listing_version(objects) if objects else ABSENT
        scope.inputs.setdefault(source.key, version)
        return [Object(prefix.bucket, key) for key in objects]

    def _download_template(self, url: str | Object, name: str) -> None:
        scope = self._scope
        data, version = download_small(scope.aws, url, LARGEST_TEMPLATE, scope.deadline)
        if len(data) > LARGEST_TEMPLATE:
            raise AgentError("step_failed", f"{name} is over 4 MiB", "leave out template: true")
        scope.inputs.setdefault(name, version)
        scope.texts[name] = data.decode("utf-8", "surrogateescape")

    def _walk_value(self, value: Any, where: str) -> None:
        for expression in expressions_in(value):
            self._walk_template(str(expression), where, is_file=False)

    def _template_names(self) -> TemplateNames:
        # Jinja is slow to load, so a config with no expression never loads it.
        from agent.inputs.template_names import TemplateNames

        return TemplateNames(self._names)

    def _walk_template(self, text: str, where: str, *, is_file: bool) -> None:
        template_names = self._template_names()
        try:
            uses = template_names.uses_in(text, is_file=is_file)
        except Exception as error:  # A fetched file may hold anything, and the parser may raise anything.
            self.gaps.append(Gap(where, AgentError("expression_failed", f"not a valid template: {error}")))
            return

        self.instance_values.update(uses.facts)
        for lookup in uses.lookups:
            place = f"{where}:{lookup.line}" if is_file else where
            if lookup.function in (PARAMETER, SECRET):
                self._note_parameter_lookup(lookup, place)
            else:
                self._note_instance_lookup(lookup, place)

    def _note_parameter_lookup(self, lookup: Lookup, where: str) -> None:
        with self._errors_as_gaps(where):
            for name in self._names_of(lookup):
                self.inputs.setdefault(Input(lookup.function, name), where)

    def _note_instance_lookup(self, lookup: Lookup, where: str) -> None:
        """Note a call of tag() or imds(). Only an argument that is written out has a `value`."""
        key = getattr(lookup.name, "value", ANY)
        argument = "..." if key == ANY else repr(key)
        self.instance_values.add(f"{lookup.function}({argument})")
        if lookup.function == TAG:
            self.inputs.setdefault(Input(TAG, str(key)), where)

    def _names_of(self, lookup: Lookup) -> list[str]:
        if lookup.name is None:
            problem = f"the name that {lookup.function}() gets shows only when the template runs"
            raise AgentError("input_unknown", problem, f"call {lookup.function}() itself, outside any macro")

        template_names = self._template_names()
        try:
            if self._allows_patterns:
                names = template_names.patterns_of(lookup.name, lookup.frames)
            else:
                names = template_names.values_of(lookup.name, lookup.frames)
            if any(_has_no_fixed_part(name) for name in names):
                # This raises an error that says which part is not known.
                template_names.values_of(lookup.name, lookup.frames)
            return names
        except Unknown:
            raise
        except AgentError:
            # The name may be valid only under its condition, as in `ssm(vars.x) if vars.x is defined`.
            return template_names.values_of(lookup.name, lookup.frames, with_conditions=True)

    @contextlib.contextmanager
    def _errors_as_gaps(self, where: str) -> Iterator[None]:
        try:
            yield
        except AgentError as error:
            # A name that cannot be made at all is no gap in a step that is not run.
            if error.code == "expression_failed" and self._is_current_step_skipped():
                return
            self.gaps.append(Gap(where, error))

    def _is_current_step_skipped(self) -> bool:
        step = self._current_step
        if step is None or not step.when:
            return False
        try:
            return not self._names.condition(step.when)
        except AgentError:
            return False


def _kind_of_url(url: str) -> str:
    if url.startswith("http"):
        return WEB
    if is_prefix(url):
        return PREFIX
    return OBJECT


def _has_no_fixed_part(pattern: str) -> bool:
    return ANY in pattern and not pattern.strip(ANY + "/")
