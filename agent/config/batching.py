"""Groups the parameters that can be read in one call. A fleet that reads them one by one throttles itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agent.aws import parameters
from agent.aws.connection import Aws
from agent.config.plan import Step, expressions_in
from agent.deadline import Deadline


class Batch:
    """The parameters of steps that have nothing between them that could write one."""

    def __init__(self) -> None:
        self.names: dict[str, None] = {}  # This is a set that keeps its order.
        self._values: dict[str, parameters.Value] | None = None

    def add(self, name: str) -> None:
        self.names[name] = None

    def read(self, aws: Aws, name: str, deadline: Deadline) -> parameters.Value:
        """Return one parameter, reading the whole batch at the first call."""
        is_worth_batching = len(self.names) > 1 and name in self.names
        if is_worth_batching and self._values is None:
            self._values = parameters.read_parameters(aws, list(self.names), deadline)

        if self._values and name in self._values:
            return self._values[name]
        # A parameter that the batch lacks is asked for alone, which gives its own error.
        return parameters.read_parameter(aws, name, deadline)


def batches(steps: Sequence[Step], variables: Mapping[str, Any]) -> list[Batch]:
    """Return the batch of each step. `variables` are the vars that are still to be worked out."""
    step_batches = []
    shared_batch = Batch()
    shared_vars: set[str] = set()

    for step in steps:
        # A step with a condition may never need its values, and one with `needs` runs out of turn.
        needs_own_batch = bool(step.when) or step.needs is not None
        if needs_own_batch:
            batch = Batch()
            visited_vars = set(shared_vars)
        else:
            batch = shared_batch
            visited_vars = shared_vars

        for name in _parameter_names(dict(step.options), variables, visited_vars):
            batch.add(name)
        step_batches.append(batch)

        # A step that is not local could write a parameter, so the steps after it must read afresh.
        if not step.action.local:
            shared_batch = Batch()

    return step_batches


def _parameter_names(value: Any, variables: Mapping[str, Any], visited_vars: set[str]) -> Iterator[str]:
    """Yield each name that is written out in a call of ssm(), in the value or in the vars that it uses."""
    for text in expressions_in(value):
        # Jinja is slow to load, so a config with no expression never loads it.
        from agent.config import expressions

        tree = expressions.parse(text)
        yield from expressions.written_arguments(tree, "ssm")

        for name in expressions.references(tree, "vars"):
            if name in variables and name not in visited_vars:
                visited_vars.add(name)
                yield from _parameter_names(variables[name], variables, visited_vars)
