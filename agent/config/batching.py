"""Parameters that can be read together. A fleet that reads them one by one throttles itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agent.aws import parameters
from agent.aws.connection import Aws
from agent.config.plan import Step
from agent.deadline import Deadline
from agent.steps.options import Expression


class Batch:
    """The parameters of steps that have nothing between them that could write one."""

    def __init__(self) -> None:
        self.names: dict[str, None] = {}
        self._values: dict[str, parameters.Value] | None = None

    def read(self, aws: Aws, name: str, deadline: Deadline) -> parameters.Value:
        """What the batch cannot give is asked for alone, which also gives the right error."""
        if self._values is None and name in self.names and len(self.names) > 1:
            self._values = parameters.read_parameters(aws, list(self.names), deadline)
        return (self._values or {}).get(name) or parameters.read_parameter(aws, name, deadline)


def batches(steps: Sequence[Step], variables: Mapping[str, Any]) -> list[Batch]:
    """The batch of each step. `variables` are those that are still to be worked out."""
    found, batch, seen = [], Batch(), set[str]()
    for step in steps:
        # A step with a condition may never need its values, and one with `needs` runs out of turn.
        apart = bool(step.when) or step.needs is not None
        found.append(Batch() if apart else batch)
        found[-1].names.update(dict.fromkeys(_names(dict(step.options), variables, set(seen) if apart else seen)))
        if not step.action.local:
            batch = Batch()
    return found


def _names(value: Any, variables: Mapping[str, Any], seen: set[str]) -> Iterator[str]:
    if isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _names(item, variables, seen)
    elif isinstance(value, Expression):
        from agent.config import expressions

        tree = expressions.parse(value)
        yield from expressions.written_arguments(tree, "ssm")
        for name in expressions.references(tree, "vars"):
            if name in variables and name not in seen:
                seen.add(name)
                yield from _names(variables[name], variables, seen)
