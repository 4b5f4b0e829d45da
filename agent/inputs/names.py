"""Works out the names that expressions make, away from a run, and says which fact is missing when it cannot."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Callable

from agent.aws import parameters
from agent.aws.connection import Aws
from agent.config.plan import Item, Step
from agent.config.scope import Evaluation, Scope
from agent.deadline import Deadline
from agent.errors import AgentError, Missing
from agent.host.facts import typed_fact
from agent.steps.options import Expression, as_text

if TYPE_CHECKING:
    from jinja2 import nodes

    from agent.inputs.lookups import Frames

ANY = "\0"  # in a name, the part that is not known
_SOME_ITEM = object()


class Unknown(AgentError):
    def __init__(self, what: str, why: str, flag: str = "") -> None:
        hint = f"give it with --var {flag}=VALUE" if flag else "put the fixed part of the name in the config"
        super().__init__("input_unknown", f"the name depends on {what}, which {why}", hint)


class Names(Evaluation):
    """`facts` stand in for the instance's own, under names such as host.arch and tag.Stage."""

    def __init__(self, scope: Scope, facts: Mapping[str, str] | None = None, *, reads_values: bool = True) -> None:
        super().__init__(scope, scope.deadline)
        self.scope = scope
        self._facts, self._reads_values = facts or {}, reads_values

    def values_of(self, expression: nodes.Expr, frames: Frames, *, conditions: bool = False) -> list[str]:
        from jinja2 import nodes

        from agent.inputs.lookups import program

        if isinstance(expression, nodes.Const) and not conditions:
            return [str(expression.value)]
        printed = self._evaluate(program(expression, frames, conditions=conditions))
        return [str(json.loads(line)) for line in printed.split("\n")[:-1]]

    def patterns_of(self, expression: nodes.Expr, frames: Frames, within: tuple[str, ...] = ()) -> list[str]:
        """The same, with ANY for each part that is not known."""
        from jinja2 import nodes

        from agent.inputs.lookups import names_bound

        try:
            return self.values_of(expression, frames)
        except Unknown:
            pass
        if isinstance(expression, (nodes.Concat, nodes.Add)):
            parts = [self.patterns_of(part, frames, within) for part in expression.iter_child_nodes()]  # type: ignore[arg-type]
            return ["".join(choice) for choice in itertools.product(*parts)]
        if isinstance(expression, nodes.CondExpr) and expression.expr2:
            return [
                p for branch in (expression.expr1, expression.expr2) for p in self.patterns_of(branch, frames, within)
            ]
        if isinstance(expression, nodes.Getattr) and getattr(expression.node, "name", "") == "vars":
            name = expression.attr
            if name not in within and name not in self.scope.captured_later:
                return self.patterns_in(self.scope.declared[name], (*within, name))
        for index in reversed(range(len(frames))) if isinstance(expression, nodes.Name) else ():
            if getattr(expression, "name", "") in names_bound(frame := frames[index]):
                simple = isinstance(frame, nodes.Assign) and isinstance(frame.target, nodes.Name)
                return self.patterns_of(frame.node, frames[:index], within) if simple else [ANY]
        return [ANY]

    def patterns_in(self, value: Any, within: tuple[str, ...] = ()) -> list[str]:
        try:
            return [as_text(self.expand(value)[0])]
        except Unknown:
            from jinja2 import nodes

            from agent.config.expressions import parse

        body = parse(str(value)).body if isinstance(value, Expression) else []
        parts = [
            part for node in body for part in (node.nodes if isinstance(node, nodes.Output) else [nodes.Const(ANY)])
        ]
        return self.patterns_of(nodes.Concat(parts), (), within) if parts else [ANY]

    def _given(self, name: str, shown: str = "") -> str:
        if name not in self._facts:
            raise Unknown(shown or name, "only an instance knows", name)
        return self._facts[name]

    def turn_to(self, step: Step) -> None:
        """Give `item` that step's value."""
        self.item = step.item or (None if step.each is None else Item(_SOME_ITEM))

    def _item(self, item: Item) -> Any:
        if item.value is _SOME_ITEM:
            raise Unknown("item", "is of a list that shows only when the step runs")
        return super()._item(item)

    def _var(self, name: str) -> Any:
        if name in self.scope.captured_later and name not in self.scope.known:
            raise Unknown(f"vars.{name}", "a step captures", name)
        return super()._var(name)

    def _instance_fact(self, name: str) -> str:
        return super()._instance_fact(name) if self.scope.aws.on_instance else self._given(f"instance.{name}")

    def _host_fact(self, name: str) -> Any:
        if self.scope.aws.on_instance:
            return super()._host_fact(name)
        return typed_fact(name, self._given(f"host.{name}"))

    def _termination_fact(self, name: str) -> Any:
        return typed_fact(name, self._given(f"termination.{name}"))

    def _imds(self, path: str) -> str:
        return super()._imds(path) if self.scope.aws.on_instance else self._given(f"imds.{path}", f"imds('{path}')")

    def _tag(self, key: str, has_default: bool) -> str:
        if not self.scope.aws.on_instance:
            return self._given(f"tag.{key}", f"tag('{key}')")
        known = self.scope.texts.get(f"tag:{key}")
        return super()._tag(key, has_default) if known is None else known

    def _wait_for_tag(self, key: str, has_default: bool) -> Deadline:
        return self.scope.deadline.at_most(0)

    def _parameter(
        self, kind: str, name: str, read: Callable[[Aws, str, Any], parameters.Value], key: str | None = None
    ) -> str:
        if not self._reads_values:
            raise Unknown(f"{kind}('{name}')", "can change")
        if self.scope.inputs.get(f"{kind}:{name}") == "absent":
            raise Missing("not_found", f"{kind}:{name} does not exist", "check the name and the region")
        known = self.scope.texts.get(f"{kind}:{name}")
        return super()._parameter(kind, name, read, key) if known is None else known
