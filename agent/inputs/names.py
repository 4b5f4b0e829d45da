"""Works out the names that expressions make, away from a run, and says which fact is missing when it cannot."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from agent.config.plan import Item, Step
from agent.config.scope import ABSENT, Evaluation, ParameterReader, Scope
from agent.deadline import Deadline
from agent.errors import AgentError, Missing
from agent.host.facts import typed_fact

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

    def _given_fact(self, name: str, shown_as: str = "") -> str:
        if name not in self._facts:
            raise Unknown(shown_as or name, "only an instance knows", name)
        return self._facts[name]
