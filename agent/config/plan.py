"""The plan: a config that has been checked, with its steps named and its values still unexpanded."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from agent.config.problems import Position
from agent.redaction.names import mask_script
from agent.steps.action import Action
from agent.steps.options import Expression, as_text, options_of
from agent.terminal import shorten

LONGEST_DEFAULT_NAME = 80
LONGEST_ITEM = 60
_LONGEST_SUBJECT_READ = 2000
# The two groups are the whole URL but for its password and its query, either of which may be a secret.
_URL = re.compile(r"(https?://)(?:[^/\s]*@)?([^\s?]*)(?:\?[^\s\"']*)?")


class Item(NamedTuple):
    """One element of a step's `each`."""

    value: Any
    number: int = 0
    family: str = ""  # The name of the step that has the `each`.
    is_secret: bool = False
    key: str = ""  # This tells apart the items of a computed list, which share their step's name.


class Step(NamedTuple):
    action: type[Action]
    options: Mapping[str, Any]
    position: Position
    name: str = ""
    when: str = ""
    always: bool = False
    sensitive: bool = False
    needs: tuple[str, ...] | None = None
    controls: Mapping[str, Any] = {}  # The controls that may be expressions, such as `timeout`.
    has_default_name: bool = False
    places: Mapping[str, Position] = {}  # Where the value of each option stands.
    # `each` is a list that is known only when its turn comes. A written list becomes a step for each `item` instead.
    each: Any = None
    item: Item | None = None

    @property
    def kind(self) -> str:
        """The first option of an action names its kind."""
        return next(iter(options_of(self.action)))

    @property
    def family(self) -> str:
        """The step's name in the config, by which other steps know all of its items."""
        return self.item.family if self.item else self.name

    @property
    def is_repeatable(self) -> bool:
        return self.action.is_repeatable(self.options)

    def captures(self) -> list[str]:
        """Return the names of the vars that this step sets."""
        return [str(self.options[key]) for key in ("capture", "capture_error") if key in self.options]

    def mentions(self) -> list[str]:
        """Return the steps that its options name, as `restart_on` does."""
        names: list[str] = []
        for option in options_of(self.action).values():
            if option.names_steps and option.name in self.options:
                names += option.type.convert(self.options[option.name])
        return names

    def dependencies(self) -> list[str]:
        """Return the steps that it waits for by name."""
        return list(self.needs or ()) + self.mentions()


class Plan(NamedTuple):
    settings: Mapping[str, Any]  # The top-level keys, but for the lists of steps.
    sections: Mapping[str, Sequence[Step]]

    def all_steps(self) -> Iterator[Step]:
        for steps in self.sections.values():
            yield from steps


def expressions_in(value: Any) -> Iterator[Expression]:
    """Yield each expression in a value of the plan, at any depth."""
    if isinstance(value, Expression):
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from expressions_in(item)
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from expressions_in(item)


def prerequisites(steps: Sequence[Step]) -> list[set[int]]:
    """Return, for each step, the indexes of those that it waits for directly.

    A name from outside the list is of a step that has finished already.
    """
    index_by_name = {}
    for index, step in enumerate(steps):
        index_by_name[step.name] = index
        index_by_name[step.family] = index

    all_waits = []
    # A step without `needs` waits for all before it, and so stands for them. That keeps the number of edges linear.
    last_sequential = 0
    # A step that runs alone, as a reboot does, is waited for even by the later steps that have `needs`.
    last_alone = None
    for index, step in enumerate(steps):
        waits: set[int] = set()
        if step.needs is None or step.action.alone:
            waits.update(range(last_sequential, index))
            last_sequential = index
        elif last_alone is not None:
            waits.add(last_alone)

        for name in step.dependencies():
            if name in index_by_name:
                waits.add(index_by_name[name])
        all_waits.append(waits)

        if step.action.alone:
            last_alone = index
    return all_waits


def named(steps: Iterable[Step], taken: Iterable[str] = ()) -> list[Step]:
    """Name each unnamed step for its kind and subject, so that adding a step renames no other."""
    steps = list(steps)
    names = _UniqueNames(taken)
    names.reserve(step.name for step in steps)

    named_steps = []
    for step in steps:
        if not step.name:
            name = names.take(_default_name(step))
            step = step._replace(name=name, has_default_name=True)
        named_steps.append(step)
    return named_steps


def with_items(steps: Iterable[Step]) -> list[Step]:
    """Make a step of each item of a written `each`. It is named for its item, so that adding one renames no other."""
    steps = list(steps)
    names = _UniqueNames(step.name for step in steps)

    expanded = []
    for step in steps:
        if step.each and isinstance(step.each, list):
            expanded += _item_steps(step, names)
        else:
            expanded.append(step)
    return expanded


class _UniqueNames:
    """Gives out each name once. A repeat becomes "name (2)", then "name (3)"."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._repeats: Counter[str] = Counter()

    def reserve(self, names: Iterable[str]) -> None:
        self._taken.update(names)

    def take(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._repeats[wanted] += 1
            name = f"{wanted} ({self._repeats[wanted] + 1})"
        self._taken.add(name)
        return name


def _item_steps(step: Step, names: _UniqueNames) -> list[Step]:
    item_steps = []
    needs = step.needs
    for number, value in enumerate(step.each):
        name = names.take(f"{step.name} [{_item_label(step, number, value)}]")
        item_steps.append(step._replace(name=name, needs=needs, each=None, item=Item(value, number, step.name)))
        # The items of a step that runs out of turn still run one after another.
        if needs is not None:
            needs = (name,)
    return item_steps


def _item_label(step: Step, number: int, value: Any) -> str:
    if step.sensitive:
        return str(number + 1)
    return shorten(_as_name(as_text(value)), LONGEST_ITEM)


def _default_name(step: Step) -> str:
    if step.kind == "reboot":
        return step.kind
    if step.sensitive and step.kind in ("run", "wait", "fetch"):
        return f"{step.kind} (sensitive)"

    line = _first_command_line(_subject_of(step))
    subject = _as_name(_URL.sub(r"\1\2", line[:_LONGEST_SUBJECT_READ]))
    return shorten(f"{step.kind} {subject}".strip(), LONGEST_DEFAULT_NAME)


def _subject_of(step: Step) -> str:
    """Return, as text, the value of the key that names the step's kind."""
    subject = step.options.get(step.kind, "")
    if isinstance(subject, dict):
        subject = subject.get("run", "")
    if isinstance(subject, (list, tuple)):
        return " ".join(str(part) for part in subject)
    return str(subject)


def _first_command_line(text: str) -> str:
    """Skip blank lines, comments and shell options, which do not tell one script from another."""
    for line in text.splitlines():
        line = line.strip()
        if line and not line.startswith(("#", "set -")):
            return line
    return ""


def _as_name(text: str) -> str:
    """Only what looks secret is masked here, as a name must be the same whichever secrets this process knows."""
    return " ".join(mask_script(text).split())
