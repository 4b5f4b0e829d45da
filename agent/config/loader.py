"""Reads a config and its includes into a plan, gathering every problem on the way."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, Callable, NamedTuple

from agent.config.blocks import StepTraits
from agent.config.order import order_problems
from agent.config.plan import Plan, Step, named, with_items
from agent.config.problems import WHOLE_FILE, ConfigError, Position
from agent.config.reader import Map, Reader, Seq, position_in
from agent.config.settings import SECTIONS, Settings
from agent.config.step_reader import StepReader
from agent.config.text import STARTER, is_script, refuse_other_formats
from agent.errors import AgentError, suggestion
from agent.host.scripts import interpreter_of
from agent.redaction import public_url
from agent.steps.options import Expression, is_null

DEEPEST_INCLUDE = 10
MOST_INCLUDES = 200
MOST_STEPS = 10_000
_MOST_UNDECLARED_VARS_REPORTED = 100


class Document(NamedTuple):
    source: str
    text: str

    @property
    def name(self) -> str:
        return "<stdin>" if self.source == "-" else public_url(self.source)


NO_CONFIG = Document("", "steps: []")

# An includer is given an item of `include`, the document that holds it, and the settings so far.
# It returns the included document, or None if that cannot be read offline.
Includer = Callable[[Any, Document, Mapping[str, Any]], "Document | None"]


class Loader(StepReader):
    """After `load`, even a failed one, `settings` holds each top-level value that was valid."""

    def __init__(self, include: Includer, given_vars: Collection[str] = ()) -> None:
        super().__init__()
        self.settings: dict[str, Any] = {}
        self._include = include
        self._given_vars = given_vars
        self._sections: dict[str, list[Step]] = {section: [] for section in SECTIONS}
        self._loaded_sources: set[str] = set()
        # A document that was not read may hold the step or the var that another one names.
        self._has_unread_document = False
        self._has_failed_fetch = False

    def load(self, root: Document) -> Plan:
        """Raise ConfigError with every error that is found. Warnings stay in `problems`."""
        if is_script(root.text):
            self._load_script(root)
        else:
            self.settings = self._load_document(root, parents=[])

        sections = self._name_steps()
        self._check_order(sections)
        plan = Plan(self.settings, self._expand_items(sections))
        self._check_vars(plan)

        self._sort_problems()
        errors = [problem for problem in self.problems if not problem.warning]
        if errors:
            raise ConfigError(errors, offline=not self._has_failed_fetch)
        return plan

    def _load_script(self, document: Document) -> None:
        """A script is a config of one step, with no settings."""
        # Like every step kind, this one is loaded only for a config that uses it.
        from agent.steps.script import NAME, Script

        text = document.text.lstrip()
        first_line = text.partition("\n")[0]
        if not interpreter_of(text) or "\r" in first_line:
            message = "the #! line must name an interpreter, such as /bin/bash, and end in LF or CRLF"
            self.complain(Position(document.name), message)

        step = Step(Script, {NAME: text}, Position(document.name, WHOLE_FILE), NAME)
        self._sections["steps"].append(step)

    def _load_document(self, document: Document, parents: list[Document]) -> dict[str, Any]:
        """Add its steps after those of its includes, and return its settings merged over theirs."""
        self._loaded_sources.add(document.source)
        top = self._parse(document)
        if top is None:
            self._has_unread_document = True
            return {}

        extension_keys = [key for key in top if key.startswith("x-")]
        own_settings = self.read(Settings, top, StepTraits(), other_keys=extension_keys)
        self._drop_computed_mappings(own_settings, top)

        step_lists = {}
        for section in SECTIONS:
            step_lists[section] = own_settings.pop(section, Seq())
        includes = own_settings.pop("include", [])
        if not isinstance(includes, list):
            includes = [includes]

        # While includes are read, `settings` is all that is known so far. The parents' win, and then this file's.
        overriding_settings = _merge_settings(own_settings, self.settings)
        included_settings: dict[str, Any] = {}
        chain = [*parents, document]
        for index, item in enumerate(includes):
            self.settings = _merge_settings(included_settings, overriding_settings)
            included = self._read_include(item, position_in(top, ("include", index), top.position), chain)
            if included is not None:
                included_settings = _merge_settings(included_settings, self._load_document(included, chain))

        for section, entries in step_lists.items():
            self._add_steps(section, entries)
        return _merge_settings(included_settings, own_settings)

    def _drop_computed_mappings(self, settings: dict[str, Any], top: Map) -> None:
        """The names in `env` and `vars` are needed before anything is looked up. Only their values can be computed."""
        for key in ("env", "vars"):
            if isinstance(settings.get(key), Expression):
                del settings[key]
                advice = 'write out each name, as in {NAME: "{{ ... }}"}'
                self.complain(top.positions[key], f"{key}: cannot be one expression; {advice}")

    def _read_include(self, item: Any, position: Position, chain: list[Document]) -> Document | None:
        """Return the included document, unless it cannot be read or was included already."""
        document = self._fetch_include(item, position, chain)
        if document is None:
            self._has_unread_document = True
            return None

        if any(parent.source == document.source for parent in chain):
            cycle = " -> ".join(link.name for link in (*chain, document))
            self.complain(position, f"the includes form a cycle: {cycle}; remove one")
            self._has_unread_document = True
            return None

        if document.source in self._loaded_sources:
            return None
        return document

    def _fetch_include(self, item: Any, position: Position, chain: list[Document]) -> Document | None:
        try:
            if len(chain) > DEEPEST_INCLUDE or len(self._loaded_sources) > MOST_INCLUDES:
                raise AgentError("", f"includes may go {DEEPEST_INCLUDE} deep, and number {MOST_INCLUDES}, at most")
            document = self._include(item, chain[-1], self.settings)
        except ConfigError as error:
            self.problems += error.problems
            return None
        except AgentError as error:
            message = f"include: {error.message}"
            if error.hint:
                message += f"; {error.hint}"
            self.complain(position, message)
            self._has_failed_fetch = True
            return None

        if document is None:
            self.complain(position, "this include is not read offline: validate it on its own", warning=True)
        return document

    def _parse(self, document: Document) -> Map | None:
        reader = Reader(document.text, document.name)
        try:
            refuse_other_formats(document.text, document.name)
            top = reader.read()
        except ConfigError as error:
            self.problems += error.problems
            return None
        self.problems += reader.problems

        if isinstance(top, Map) and top:
            return top
        self.complain(Position(document.name), _why_not_a_config(top))
        return None

    def _add_steps(self, section: str, entries: Seq) -> None:
        steps = self._sections[section]
        for index, entry in enumerate(entries):
            position = entries.positions[index]
            if len(steps) == MOST_STEPS:
                advice = "fetch a prefix or an archive instead"
                self.complain(position, f"{section} may hold {MOST_STEPS:,} steps at most: {advice}")
                return
            step = self.read_step(section, entry, position)
            if step is not None:
                steps.append(step)

    def _name_steps(self) -> dict[str, list[Step]]:
        sections: dict[str, list[Step]] = {}
        for section in SECTIONS:
            taken_names = [step.name for step in _earlier_in_same_run(section, sections)]
            sections[section] = named(self._sections[section], taken_names)
        return sections

    def _check_order(self, sections: Mapping[str, list[Step]]) -> None:
        is_complete = not self._has_unread_document and not self.has_step_of_unclear_kind
        for section, steps in sections.items():
            self.problems += order_problems(steps, _earlier_in_same_run(section, sections), is_complete=is_complete)

    def _expand_items(self, sections: Mapping[str, list[Step]]) -> dict[str, list[Step]]:
        expanded = {section: with_items(steps) for section, steps in sections.items()}
        for section, steps in expanded.items():
            if len(steps) > MOST_STEPS:
                self.complain(steps[MOST_STEPS].position, f"{section} may hold {MOST_STEPS:,} steps and items at most")
        return expanded

    def _check_vars(self, plan: Plan) -> None:
        if self._has_unread_document:
            return

        known_vars = set(self._given_vars)
        declared_vars = plan.settings.get("vars")
        if isinstance(declared_vars, dict):
            known_vars.update(declared_vars)
        for step in plan.all_steps():
            known_vars.update(step.captures())

        undeclared = [use for use in self.var_uses if use.name not in known_vars and not use.may_be_undefined]
        for use in undeclared[:_MOST_UNDECLARED_VARS_REPORTED]:
            # A likely typo is an error. Any other name may still be given at launch.
            advice = suggestion(use.name, list(known_vars))
            if advice:
                self.complain(use.position, f"vars.{use.name} is not declared; {advice}")
            else:
                self.complain(use.position, f"vars.{use.name} is not declared; it must come from --var", warning=True)

    def _sort_problems(self) -> None:
        """Files stay in the order in which they were met, and each file's problems go from top to bottom."""
        files = list(dict.fromkeys(problem.position.file for problem in self.problems))
        self.problems = sorted(set(self.problems), key=lambda problem: (files.index(problem.position.file), problem))


def _earlier_in_same_run(section: str, sections: Mapping[str, list[Step]]) -> list[Step]:
    """`on_service` follows `steps` in the same run, so the two share their names."""
    return sections["steps"] if section == "on_service" else []


def _why_not_a_config(top: Any) -> str:
    if not top or is_null(top):
        return f"the config is empty; the smallest is:\n{STARTER}"
    if isinstance(top, list):
        return "a config is a mapping with a key `steps`, but this is a list: put `steps:` above it"
    return "a config is a mapping with a key `steps`, but this is plain text: if it is a script, give it a #! line"


def _merge_settings(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """`env`, `vars` and `signals` are merged key by key. For every other setting, the upper one wins."""
    merged = {**lower, **upper}
    for key in ("env", "vars", "signals"):
        if key not in upper or not isinstance(lower.get(key), dict):
            continue
        if isinstance(upper[key], dict):
            merged[key] = {**lower[key], **upper[key]}
        else:
            merged[key] = lower[key]
    return merged
