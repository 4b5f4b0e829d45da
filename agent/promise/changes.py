"""Changes that an earlier run made, and that a step such as `service` has not yet acted on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from agent.promise.record import FAILED, RUNNING, SUCCEEDED, StepState


class EarlierChanges(NamedTuple):
    """Each maps a step's name to the number of the last run in which it did so."""

    changed_in: Mapping[str, int] = {}
    succeeded_in: Mapping[str, int] = {}

    def after(self, number: int, steps: Sequence[StepState]) -> EarlierChanges:
        """These changes, and those of the run with that number."""
        changed = {step.name: number for step in steps if _may_have_changed(step)}
        succeeded = {step.name: number for step in steps if step.state == SUCCEEDED}
        return EarlierChanges({**self.changed_in, **changed}, {**self.succeeded_in, **succeeded})

    def without(self, steps: Sequence[StepState]) -> EarlierChanges:
        """Once a whole config has succeeded, nothing is owed for its steps, even to a step that is added later."""
        settled = {step.name for step in steps}
        changed = {name: number for name, number in self.changed_in.items() if name not in settled}
        return self._replace(changed_in=changed)

    def is_news_to(self, follower: str, changer: str) -> bool:
        """Within one run a follower comes after the steps that it names, so it has seen that run's changes."""
        return self.changed_in.get(changer, 0) > self.succeeded_in.get(follower, 0)

    def is_unfinished(self, name: str) -> bool:
        """Whether that step began its work, and has not succeeded since."""
        return self.is_news_to(name, name)


def _may_have_changed(step: StepState) -> bool:
    """A step that was cut short may have made its change, and will find nothing to do next time."""
    was_cut_short = step.state in (RUNNING, FAILED) and step.attempts > 0 and not step.ignored
    return step.changed or was_cut_short
