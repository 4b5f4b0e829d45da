"""Works out the names that a template's lookups ask for. This loads Jinja, so only a config with an expression does."""

from __future__ import annotations

import itertools
import json
from typing import Any, NamedTuple

from jinja2 import nodes

from agent.config.expressions import is_name, parse
from agent.inputs.lookups import Frames, Lookup, facts_in, last_assignment, lookups_in, printing_template
from agent.inputs.names import ANY, Names, Unknown
from agent.steps.options import Expression, as_text


class TemplateUses(NamedTuple):
    lookups: list[Lookup]
    facts: list[str]  # Each is a name such as instance.id.


class TemplateNames:
    def __init__(self, names: Names) -> None:
        self._names = names

    def uses_in(self, text: str, *, is_file: bool) -> TemplateUses:
        tree = parse(text, is_file)
        return TemplateUses(list(lookups_in(tree)), list(facts_in(tree)))

    def values_of(self, expression: nodes.Expr, frames: Frames, *, with_conditions: bool = False) -> list[str]:
        """Return each value that an expression in a template takes. In a loop it takes several."""
        if isinstance(expression, nodes.Const) and not with_conditions:
            return [str(expression.value)]

        printed = self._names.evaluate(printing_template(expression, frames, with_conditions=with_conditions))
        lines = printed.split("\n")[:-1]
        return [str(json.loads(line)) for line in lines]

    def patterns_in(self, value: Any, var_stack: tuple[str, ...] = ()) -> list[str]:
        """Return the patterns of a value of the plan. `var_stack` holds the vars that led here, to stop a cycle."""
        try:
            return [as_text(self._names.value_of(value))]
        except Unknown:
            if not isinstance(value, Expression):
                return [ANY]

        parts: list[nodes.Expr] = []
        for statement in parse(str(value)).body:
            if isinstance(statement, nodes.Output):
                parts += statement.nodes
            else:
                parts.append(nodes.Const(ANY))

        if not parts:
            return [ANY]
        return self.patterns_of(nodes.Concat(parts), (), var_stack)

    def patterns_of(self, expression: nodes.Expr, frames: Frames, var_stack: tuple[str, ...] = ()) -> list[str]:
        """Return what `values_of` does, with ANY for each part that is not known."""
        try:
            return self.values_of(expression, frames)
        except Unknown:
            pass

        if isinstance(expression, nodes.Concat):
            return self._joined_patterns(expression.nodes, frames, var_stack)
        if isinstance(expression, nodes.Add):
            return self._joined_patterns([expression.left, expression.right], frames, var_stack)

        if isinstance(expression, nodes.CondExpr) and expression.expr2:
            if_true = self.patterns_of(expression.expr1, frames, var_stack)
            if_false = self.patterns_of(expression.expr2, frames, var_stack)
            return if_true + if_false

        if isinstance(expression, nodes.Getattr) and is_name(expression.node, "vars"):
            return self._patterns_of_var(expression.attr, var_stack)

        if isinstance(expression, nodes.Name):
            assignment = last_assignment(expression.name, frames)
            if assignment is not None:
                return self.patterns_of(assignment.value, assignment.frames, var_stack)

        return [ANY]

    def _joined_patterns(self, parts: list[nodes.Expr], frames: Frames, var_stack: tuple[str, ...]) -> list[str]:
        patterns_of_parts = [self.patterns_of(part, frames, var_stack) for part in parts]
        return ["".join(combination) for combination in itertools.product(*patterns_of_parts)]

    def _patterns_of_var(self, name: str, var_stack: tuple[str, ...]) -> list[str]:
        if name in var_stack or name in self._names.scope.captured_later:
            return [ANY]
        return self.patterns_in(self._names.scope.declared[name], (*var_stack, name))
