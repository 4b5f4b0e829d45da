"""Reads a config and its includes into a plan, gathering every problem on the way."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, Callable, NamedTuple

from agent.config.blocks import BlockReader, is_expression
from agent.config.plan import Plan, Step, named, order_problems, with_items
from agent.config.problems import ConfigError, Position, Problem
from agent.config.reader import Map, Reader, position_in
from agent.config.settings import EACH, SECTIONS, Controls, Settings
from agent.config.text import STARTER, is_script, refuse_other_formats
from agent.errors import AgentError, suggestion
from agent.host.scripts import interpreter_of
from agent.redaction import public_url
from agent.steps.kinds import KINDS, action_of
from agent.steps.options import Plain, is_null, options_of

DEEPEST_INCLUDE = 10
MOST_INCLUDES = 200
MOST_STEPS = 10_000


class Document(NamedTuple):
    source: str
    text: str

    @property
    def name(self) -> str:
        return "<stdin>" if self.source == "-" else public_url(self.source)


NO_CONFIG = Document("", "steps: []")

# From an item of `include`, the document that holds it and the settings so far; None if it cannot be read offline.
Includer = Callable[[Any, Document, Mapping[str, Any]], "Document | None"]


class Loader(BlockReader):
    """After `load`, even a failed one, `settings` holds each top-level value that was valid."""

    def __init__(self, include: Includer, given_vars: Collection[str] = ()) -> None:
        super().__init__()
        self.settings: dict[str, Any] = {}
        self._include, self._given_vars = include, given_vars
        self._sections: dict[str, list[Step]] = {section: [] for section in SECTIONS}
        self._read: set[str] = set()
        self._complete = True
        self._unfetched = False
        self._all_steps_read = True

    def load(self, root: Document) -> Plan:
        """Raises ConfigError with every problem. Warnings stay in `problems`."""
        self.settings = self._script(root) if is_script(root.text) else self._document(root, [])
        sections = self._named_sections()
        self._check_vars(sections)
        files = list(dict.fromkeys(problem.position.file for problem in self.problems))
        self.problems = sorted(set(self.problems), key=lambda p: (files.index(p.position.file), p))
        if errors := [problem for problem in self.problems if not problem.warning]:
            raise ConfigError(errors, offline=not self._unfetched)
        return Plan(self.settings, sections)

    def _script(self, document: Document) -> dict[str, Any]:
        """It is one step, and has no settings."""
        from agent.steps.script import NAME, Script

        text, position = document.text.lstrip(), Position(document.name, 0)
        if not interpreter_of(text) or "\r" in text.partition("\n")[0]:
            self.complain(
                position._replace(line=1),
                "the #! line must name an interpreter, such as /bin/bash, and end in LF or CRLF",
            )
        self._sections["steps"].append(Step(Script, {NAME: text}, position, NAME))
        return {}

    def _document(self, document: Document, chain: list[Document]) -> dict[str, Any]:
        """Returns its settings over those of its includes."""
        self._read.add(document.source)
        top = self._parsed(document)
        if top is None:
            self._complete = False
            return {}
        own = self.read(Settings, top, others=[key for key in top if key.startswith("x-")])
        lists = {section: own.pop(section, []) for section in SECTIONS}
        includes = own.pop("include", [])
        # While includes are read, `settings` is all that is known so far: the files above, then this one.
        above, included, chain = _overlaid(own, self.settings), dict[str, Any](), [*chain, document]
        for index, item in enumerate(includes if isinstance(includes, list) else [includes]):
            self.settings = _overlaid(included, above)
            if other := self._follow(item, position_in(top, ("include", index), top.position), chain):
                included = _overlaid(included, self._document(other, chain))
        for section, items in lists.items():
            for index, item in enumerate(items):
                if len(self._sections[section]) == MOST_STEPS:
                    advice = "fetch a prefix or an archive instead"
                    self.complain(items.positions[index], f"{section} may hold {MOST_STEPS:,} steps at most: {advice}")
                    break
                self._step(section, item, items.positions[index])
        return _overlaid(included, own)

    def _follow(self, item: Any, position: Position, chain: list[Document]) -> Document | None:
        """The included document, unless it cannot be read or was included already."""
        try:
            if len(chain) > DEEPEST_INCLUDE or len(self._read) > MOST_INCLUDES:
                raise AgentError("", f"includes may go {DEEPEST_INCLUDE} deep, and number {MOST_INCLUDES}, at most")
            document = self._include(item, chain[-1], self.settings)
        except ConfigError as error:
            self.problems += error.problems
        except AgentError as error:
            self.complain(position, "; ".join(filter(None, (f"include: {error.message}", error.hint))))
            self._unfetched = True
        else:
            if document is None:
                self.complain(position, "this include is not read offline: validate it on its own", warning=True)
            elif document.source in (link.source for link in chain):
                cycle = " -> ".join(link.name for link in (*chain, document))
                self.complain(position, f"the includes form a cycle: {cycle}; remove one")
            else:
                return None if document.source in self._read else document
        self._complete = False
        return None

    def _parsed(self, document: Document) -> Map | None:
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
        if top and not is_null(top):
            what = (
                "a list: put `steps:` above it"
                if isinstance(top, list)
                else "plain text: if it is a script, give it a #! line"
            )
            self.complain(Position(document.name), f"a config is a mapping with a key `steps`, but this is {what}")
        else:
            self.complain(Position(document.name), f"the config is empty; the smallest is:\n{STARTER}")
        return None

    def _step(self, section: str, item: Any, position: Position) -> None:
        if not isinstance(item, Map):
            advice = (
                f'write "- run: {item}"'
                if item and isinstance(item, str) and len(item) < 60
                else 'write it as "- run: COMMAND"'
            )
            self.complain(
                position,
                'this step is empty: fill it in, or remove its "-"'
                if is_null(item)
                else f"a step is a mapping: {advice}",
            )
            return
        before = len(self.problems)
        kinds = [key for key in item if key in KINDS]
        if len(kinds) != 1:
            self._unclear_kind(item, kinds)
            self._all_steps_read = False
            return
        action = action_of(kinds[0])
        ours = Map(item.position)
        for key in (key for key in item if key in options_of(Controls)):
            ours.put(key, item[key], item.key_positions[key], item.positions[key])
        self.has_item = "each" in item
        controls = self.read(Controls, ours)
        each = EACH.convert(controls.pop("each")) if "each" in controls else None
        fixed = {
            key: option.type.convert(controls.pop(key))
            for key, option in options_of(Controls).items()
            if option.literal and key in controls
        }
        options = self.read(action, item, raw=fixed.pop("raw", False), others=options_of(Controls))
        if "when" in fixed:
            fixed["when"] = self._condition(item["when"], item.positions["when"])
        self.has_item = False
        if "each" in item and action.alone:
            self.complain(item.key_positions["each"], "each: a reboot cannot be repeated")
        if section == "on_terminate" and action.alone:
            self.complain(position, "a drain cannot reboot: remove this step")
        if len(self.problems) > before and not fixed.get("name"):
            fixed["name"] = str(position)
        step = Step(action, options, position, controls=controls, places=item.positions, each=each, **fixed)
        self._sections[section].append(step)

    def _unclear_kind(self, item: Map, kinds: list[str]) -> None:
        if kinds:
            advice = {
                "user": 'to run as a user, write "as"; for a file, "owner"',
                "group": 'for a file, write owner: "user:group"',
            }
            hint = advice.get(kinds[1], f'put "- " before "{kinds[1]}" to start another')
            self.complain(
                item.key_positions[kinds[1]],
                f'a step has one kind, but this has "{kinds[0]}" and "{kinds[1]}": {hint}',
            )
            return
        for key in item:
            if key not in options_of(Controls) and (advice_ := suggestion(key, list(KINDS))):
                self.complain(item.key_positions[key], f'unknown step kind "{key}"; {advice_}')
                return
        keys = ", ".join(f'"{key}"' for key in item if key not in options_of(Controls))
        self.complain(
            item.position,
            f"this step has no kind{f' (only {keys})' if keys else ''}: give it one of {', '.join(KINDS)}",
        )

    def _condition(self, when: str, position: Position) -> str:
        if isinstance(when, Plain) and when.lower() in ("yes", "no", "on", "off"):
            return str(when.lower() in ("yes", "on")).lower()
        if is_expression(when):
            self.complain(position, "when: is a bare expression: leave out the {{ }}")
        else:
            self.check_expression("{{ " + when + " }}", position)
        return str(when)

    def _named_sections(self) -> dict[str, list[Step]]:
        sections = {section: named(steps) for section, steps in self._sections.items()}
        # `on_service` follows `steps` in the same run, so they share their names.
        sections["on_service"] = named(self._sections["on_service"], [step.name for step in sections["steps"]])
        for section, steps in sections.items():
            earlier = sections["steps"] if section == "on_service" else []
            self.problems += order_problems(steps, earlier, self._complete and self._all_steps_read)
        sections = {section: with_items(steps) for section, steps in sections.items()}
        for section, steps in sections.items():
            if len(steps) > MOST_STEPS:
                self.complain(steps[MOST_STEPS].position, f"{section} may hold {MOST_STEPS:,} steps and items at most")
        return sections

    def _check_vars(self, sections: Mapping[str, list[Step]]) -> None:
        captures = [name for steps in sections.values() for step in steps for name in step.captures()]
        declared = self.settings.get("vars")
        known = {*(declared if isinstance(declared, dict) else ()), *captures, *self._given_vars}
        unknown = [(name, at) for name, at, provided_for in self.used_vars if name not in known and not provided_for]
        for name, position in unknown[:100] if self._complete else ():
            advice = suggestion(name, list(known))
            self.problems.append(
                Problem(
                    position,
                    f"vars.{name} is not declared; {advice or 'it must come from --var'}",
                    not advice,
                )
            )


def _overlaid(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """`env`, `vars` and `signals` are merged key by key. Every other setting is replaced."""
    both = {**lower, **upper}
    for key in ("env", "vars", "signals"):
        if isinstance(lower.get(key), dict) and key in upper:
            both[key] = {**lower[key], **upper[key]} if isinstance(upper[key], dict) else lower[key]
    return both
