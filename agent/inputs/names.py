"""Works out the names that expressions make, away from a run, and says which fact is missing when it cannot.

Jinja is slow to load, and a boot whose config has no expression comes here too. So it is imported where it is used.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from agent.config.plan import Item, Step
from agent.config.scope import ABSENT, Evaluation, ParameterReader, Scope
from agent.deadline import Deadline
from agent.errors import AgentError, Missing
from agent.host.facts import typed_fact
from agent.steps.options import Expression, as_text

if TYPE_CHECKING:
    from jinja2 import nodes

    from agent.inputs.lookups import Frames

# A pattern is a name in which this character stands for each part that is not known.
ANY = "\0"
_ITEM_OF_COMPUTED_LIST = object()


class Unknown(AgentError):
    """A name depends on something that only a run can know. `var` is the name by which --var can give it."""

    def __init__(self, what: str, why: str, var: str = "") -> None:
        hint = f"give it with --var {var}=VALUE" if var else "put the fixed part of the name in the config"
        super().__init__("input_unknown", f"the name depends on {what}, which {why}", hint)


class Names(Evaluation):
    """`facts` stand in for the instance's own, under names such as host.arch and tag.Stage."""

    def __init__(self, scope: Scope, facts: Mapping[str, str] | None = None, *, reads_values: bool = True) -> None:
        super().__init__(scope, scope.deadline)
        self.scope = scope
        self._facts = facts or {}
        self._reads_values = reads_values

    def turn_to(self, step: Step) -> None:
        """Give `item` the value that it has in that step."""
        if step.item:
            self.item = step.item
        elif step.each is not None:
            self.item = Item(_ITEM_OF_COMPUTED_LIST)
        else:
            self.item = None

    def value_of(self, value: Any) -> Any:
        """Expand a value of the plan. Raise Unknown if only a run could."""
        expanded, _ = self.expand(value)
        return expanded

    def values_of(self, expression: nodes.Expr, frames: Frames, *, with_conditions: bool = False) -> list[str]:
        """Return each value that an expression in a template takes. In a loop it takes several."""
        # These load Jinja, which only a config with an expression needs.
        from jinja2 import nodes

        from agent.inputs.lookups import printing_template

        if isinstance(expression, nodes.Const) and not with_conditions:
            return [str(expression.value)]

        printed = self.evaluate(printing_template(expression, frames, with_conditions=with_conditions))
        lines = printed.split("\n")[:-1]
        return [str(json.loads(line)) for line in lines]

    def patterns_in(self, value: Any, var_stack: tuple[str, ...] = ()) -> list[str]:
        """Return the patterns of a value of the plan. `var_stack` holds the vars that led here, to stop a cycle."""
        try:
            return [as_text(self.value_of(value))]
        except Unknown:
            if not isinstance(value, Expression):
                return [ANY]

        # These load Jinja, which only a config with an expression needs.
        from jinja2 import nodes

        from agent.config.expressions import parse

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
        # These load Jinja, which only a config with an expression needs.
        from jinja2 import nodes

        from agent.config.expressions import is_name
        from agent.inputs.lookups import last_assignment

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

    def read_item(self, item: Item) -> Any:
        if item.value is _ITEM_OF_COMPUTED_LIST:
            raise Unknown("item", "is of a list that shows only when the step runs")
        return super().read_item(item)

    def read_var(self, name: str) -> Any:
        if name in self.scope.captured_later and name not in self.scope.known:
            raise Unknown(f"vars.{name}", "a step captures", name)
        return super().read_var(name)

    def read_fact(self, namespace: str, name: str) -> Any:
        if self.scope.aws.on_instance and namespace not in ("termination", "failure"):
            return super().read_fact(namespace, name)

        text = self._given_fact(f"{namespace}.{name}")
        if namespace == "instance":
            return text
        return typed_fact(name, text)

    def has_failure(self) -> bool:
        """A name that is made from the failure is then unknown, and not a mistake."""
        return True

    def path_exists(self, path: str) -> bool:
        raise Unknown(f"exists('{path}')", "shows only when the step runs")

    def read_imds(self, path: str) -> str:
        if self.scope.aws.on_instance:
            return super().read_imds(path)
        return self._given_fact(f"imds.{path}", shown_as=f"imds('{path}')")

    def read_tag(self, key: str, has_default: bool) -> str:
        if not self.scope.aws.on_instance:
            return self._given_fact(f"tag.{key}", shown_as=f"tag('{key}')")

        input_name = f"tag:{key}"
        if input_name in self.scope.texts:
            return self.scope.texts[input_name]
        return super().read_tag(key, has_default)

    def tag_wait(self, key: str, has_default: bool) -> Deadline:
        return self.scope.deadline.at_most(0)

    def read_parameter(self, kind: str, name: str, read: ParameterReader, key: str | None = None) -> str:
        if not self._reads_values:
            raise Unknown(f"{kind}('{name}')", "can change")

        input_name = f"{kind}:{name}"
        if self.scope.inputs.get(input_name) == ABSENT:
            raise Missing("not_found", f"{input_name} does not exist", "check the name and the region")
        if input_name in self.scope.texts:
            return self.scope.texts[input_name]
        return super().read_parameter(kind, name, read, key)

    def _joined_patterns(self, parts: list[nodes.Expr], frames: Frames, var_stack: tuple[str, ...]) -> list[str]:
        patterns_of_parts = [self.patterns_of(part, frames, var_stack) for part in parts]
        return ["".join(combination) for combination in itertools.product(*patterns_of_parts)]

    def _patterns_of_var(self, name: str, var_stack: tuple[str, ...]) -> list[str]:
        if name in var_stack or name in self.scope.captured_later:
            return [ANY]
        return self.patterns_in(self.scope.declared[name], (*var_stack, name))

    def _given_fact(self, name: str, shown_as: str = "") -> str:
        if name not in self._facts:
            raise Unknown(shown_as or name, "only an instance knows", name)
        return self._facts[name]
