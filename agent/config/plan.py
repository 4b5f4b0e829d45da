"""A config that has been checked, with its values still unexpanded."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from agent.config.problems import Position, Problem
from agent.errors import suggestion
from agent.redaction import Secrets
from agent.redaction.names import mask_script
from agent.steps.action import Action
from agent.steps.options import as_text, options_of
from agent.terminal import shorten

LONGEST_DEFAULT_NAME, LONGEST_ITEM = 80, 60


class Item(NamedTuple):
    value: Any
    number: int = 0
    family: str = ""
    is_secret: bool = False
    key: str = ""  # tells apart the items of a computed list, which share their step's name


class Step(NamedTuple):
    action: type[Action]
    options: Mapping[str, Any]
    position: Position
    name: str = ""
    when: str = ""
    always: bool = False
    sensitive: bool = False
    needs: tuple[str, ...] | None = None
    controls: Mapping[str, Any] = {}  # those that may be expressions
    has_default_name: bool = False
    places: Mapping[str, Position] = {}  # of its options' values
    each: Any = None  # a list that is known only when its turn comes. One that is written out makes a step an item
    item: Item | None = None

    @property
    def kind(self) -> str:
        return next(iter(options_of(self.action)))

    @property
    def family(self) -> str:
        """Its name in the config, by which other steps know all of its items."""
        return self.item.family if self.item else self.name

    @property
    def is_repeatable(self) -> bool:
        return self.action.is_repeatable(self.options)

    def captures(self) -> list[str]:
        return [str(self.options[key]) for key in ("capture", "capture_error") if key in self.options]

    def mentions(self) -> list[str]:
        """The steps that its options name, as `restart_on` does."""
        naming = [option for option in options_of(self.action).values() if option.names_steps]
        return [name for o in naming if o.name in self.options for name in o.type.convert(self.options[o.name])]


class Plan(NamedTuple):
    settings: Mapping[str, Any]  # the top-level keys, but for the lists of steps
    sections: Mapping[str, Sequence[Step]]


def named(steps: Iterable[Step], taken: Iterable[str] = ()) -> list[Step]:
    """Name each step for its kind and subject, so that adding a step renames no other."""
    steps, repeats = list(steps), Counter[str]()
    used = {*taken, *(step.name for step in steps)}
    for index, step in enumerate(steps):
        if not step.name:
            name = base = _default_name(step)
            while name in used:
                repeats[base] += 1
                name = f"{base} ({repeats[base] + 1})"
            used.add(name)
            steps[index] = step._replace(name=name, has_default_name=True)
    return steps


def with_items(steps: Iterable[Step]) -> list[Step]:
    """A step for each item of a written list. It is named for its item, so that adding one renames no other."""
    steps, found = list(steps), list[Step]()
    used = {step.name for step in steps}
    for step in steps:
        if not (step.each and isinstance(step.each, list)):
            found.append(step)
            continue
        for number, value in enumerate(step.each):
            label = str(number + 1) if step.sensitive else shorten(_as_name(as_text(value)), LONGEST_ITEM)
            first = f"{step.name} [{label}]"
            names = itertools.chain([first], (f"{first} ({count})" for count in itertools.count(2)))
            used.add(name := next(name for name in names if name not in used))
            needs = (found[-1].name,) if number and step.needs is not None else step.needs
            found.append(step._replace(name=name, needs=needs, each=None, item=Item(value, number, step.name)))
    return found


def _default_name(step: Step) -> str:
    subject = step.options.get(step.kind, "")
    if step.sensitive and step.kind in ("run", "wait", "fetch"):
        return f"{step.kind} (sensitive)"
    if isinstance(subject, dict):
        subject = subject.get("run", "")
    text = " ".join(map(str, subject)) if isinstance(subject, (list, tuple)) else str(subject)
    lines = (line.strip() for line in text.splitlines())
    first = next((line for line in lines if line and not line.startswith(("#", "set -"))), "")
    first = re.sub(r"(https?://)(?:[^/\s]*@)?([^\s?]*)(?:\?[^\s\"']*)?", r"\1\2", first[:2000])
    subject = "" if step.kind == "reboot" else _as_name(first)
    return shorten(f"{step.kind} {subject}".strip(), LONGEST_DEFAULT_NAME)


def _as_name(text: str) -> str:
    """Only what looks secret is masked here. A name identifies its step, whichever secrets this process knows."""
    return " ".join(Secrets().mask(mask_script(text)).split())


def prerequisites(steps: Sequence[Step]) -> list[set[int]]:
    """For each step, those that it waits for directly. Names from outside the list have finished already."""
    index_of = {name: index for index, step in enumerate(steps) for name in (step.name, step.family)}
    waits: list[set[int]] = []
    # A step without `needs` stands for all before it, which keeps the number of edges linear.
    last_in_line, last_alone = 0, None
    for index, step in enumerate(steps):
        if step.needs is None or step.action.alone:
            waits.append(set(range(last_in_line, index)))
            last_in_line = index
        else:
            waits.append(set() if last_alone is None else {last_alone})
        waits[-1].update(index_of[name] for name in (*(step.needs or ()), *step.mentions()) if name in index_of)
        if step.action.alone:
            last_alone = index
    return waits


def order_problems(steps: Sequence[Step], earlier: Sequence[Step], complete: bool) -> list[Problem]:
    """`earlier` have finished before these begin. Unless `complete`, an unread include may hold more."""
    problems, first_at = [], {step.name: step.position for step in earlier}
    for step in steps:
        if step.name in first_at:
            problems.append(
                Problem(
                    step.position,
                    f'the name "{step.name}" is taken, at {first_at[step.name]}: choose another',
                )
            )
        first_at.setdefault(step.name, step.position)
    for step in steps:
        for name in (*(step.needs or ()), *step.mentions()):
            if name not in first_at and complete:
                advice = (
                    len(problems) < 20 and suggestion(name, list(first_at))
                ) or f"give a step `name: {name}`, or remove it"
                problems.append(
                    Problem(
                        step.position,
                        f'step "{step.name}" refers to "{name}", but no step here has that name; {advice}',
                    )
                )
    if cycle := _cycle(prerequisites(steps)):
        names = [f'"{steps[index].name}"' for index in cycle]
        chain = " waits for ".join(names if len(names) < 12 else [*names[:5], "...", *names[-5:]])
        advice = "take one out of `needs` or `restart_on`, or move a step: one without `needs` waits for all before it"
        problems.append(Problem(steps[cycle[0]].position, f"the steps form a cycle: {chain}; {advice}"))
    return problems


def _cycle(waits: list[set[int]]) -> list[int]:
    import graphlib

    if all(other < index for index, others in enumerate(waits) for other in others):
        return []
    try:
        graphlib.TopologicalSorter(dict(enumerate(waits))).prepare()
    except graphlib.CycleError as error:
        return list(reversed(error.args[1]))
    return []
