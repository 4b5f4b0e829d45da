"""Runs a check for each way in which a template's parameters and conditions can fall, and weighs what it finds.

A finding is an error only if it is one in all of them. Otherwise it is a warning that says when it holds.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Callable, NamedTuple

from agent.config.problems import Position, Problem
from agent.config.reader import Map
from agent.tools.wiring.findings import Finding, Findings, Level
from agent.tools.wiring.resolver import Resolver

MOST_DEPLOYMENTS = 64

# This returns None if the resource that it checks is not created.
Check = Callable[[Resolver], "Findings | None"]
_Key = tuple[Position, str]  # A finding is known by its position and its topic.


class Outcome(NamedTuple):
    problems: list[Problem]
    has_checked: bool


class _Deployment(NamedTuple):
    findings: Findings
    conditions: dict[str, bool]


class _Search(NamedTuple):
    deployments: list[_Deployment]
    is_complete: bool

    def findings(self) -> Iterator[tuple[_Key, Finding]]:
        for deployment in self.deployments:
            yield from deployment.findings.by_key.items()

    def having(self, key: _Key) -> list[_Deployment]:
        return [deployment for deployment in self.deployments if key in deployment.findings.by_key]


def check_every_deployment(top: Map, file_lines: Sequence[str], check: Check, position: Position) -> Outcome:
    # The general search leaves each parameter unknown. The other gives it its default, and so can say more.
    general = _search(top, file_lines, check, uses_defaults=False)
    by_default = _search(top, file_lines, check, uses_defaults=True)
    # The defaults may leave the resource out.
    usual = by_default if by_default.deployments else general

    problems = {}
    for key, finding in usual.findings():
        if key not in problems:
            problems[key] = _problem(key, finding, general, found_in=usual)
    for key, finding in general.findings():
        if key not in problems and _is_of_another_branch(key, finding.level, general):
            problems[key] = _problem(key, finding, general, found_in=general)

    result = list(problems.values())
    if not general.is_complete:
        message = f"not checked: more than {MOST_DEPLOYMENTS} combinations of conditions, so errors show as warnings"
        result.append(Problem(position, message, warning=True))
    deployments = usual.deployments + general.deployments
    return Outcome(result, any(deployment.findings.has_checked for deployment in deployments))


def _search(top: Map, file_lines: Sequence[str], check: Check, *, uses_defaults: bool) -> _Search:
    """Only the conditions that the check meets are varied."""
    deployments = []
    waiting: list[list[bool]] = [[]]
    for _ in range(MOST_DEPLOYMENTS):
        if not waiting:
            break
        choices = waiting.pop(0)
        resolver = Resolver(top, file_lines, choices, uses_defaults=uses_defaults)
        findings = check(resolver)
        if findings:
            deployments.append(_Deployment(findings, resolver.conditions))

        # Past the given choices, the resolver took each undecided comparison to be true. Each is yet to be false.
        made = list(resolver.assumed.values())
        for index in range(len(choices), len(made)):
            waiting.append([*made[:index], False])
    return _Search(deployments, is_complete=not waiting)


def _is_of_another_branch(key: _Key, level: Level, general: _Search) -> bool:
    """A finding that the defaults do not show is either of another branch, or comes only from not knowing them."""
    return level is not Level.NOT_CHECKED and len(general.having(key)) < len(general.deployments)


def _problem(key: _Key, finding: Finding, general: _Search, found_in: _Search) -> Problem:
    """Make a finding an error or a warning, by the deployments in which it holds."""
    position, _topic = key
    message = finding.message
    if finding.level is Level.NOT_CHECKED:
        return Problem(position, message, warning=True)

    having = general.having(key)
    if having and len(having) == len(general.deployments):
        is_always_error = all(each.findings.by_key[key].level is Level.ERROR for each in having)
        is_error = is_always_error and general.is_complete
        return Problem(position, message, warning=not is_error)

    when = _when(key, general) or _when(key, found_in)
    if not when:
        when = "under some conditions" if having else "with the parameters' defaults"
    return Problem(position, f"{when}, {message}", warning=True)


def _when(key: _Key, search: _Search) -> str:
    """Name the conditions that set the deployments with this finding apart from the others."""
    having = search.having(key)
    if not having:
        return ""
    others = [deployment for deployment in search.deployments if key not in deployment.findings.by_key]

    clauses = []
    for name, holds in having[0].conditions.items():
        is_shared = all(deployment.conditions.get(name) is holds for deployment in having)
        is_telling = any(deployment.conditions.get(name) is (not holds) for deployment in others)
        if is_shared and is_telling:
            clauses.append(f"{name} is {str(holds).lower()}")
    return f"when {' and '.join(clauses)}" if clauses else ""
