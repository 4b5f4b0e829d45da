"""Chooses the downloads that can start before their step with no change of meaning."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from agent.config.plan import Step
from agent.config.scope import Evaluation, Scope
from agent.deadline import Deadline
from agent.engine.prefetch import Prefetcher
from agent.errors import AgentError
from agent.promise.record import StepState
from agent.promise.verdict import is_due


def start_downloads(
    steps: Sequence[Step],
    states: Sequence[StepState],
    scope: Scope,
    prefetcher: Prefetcher,
    deadline: Deadline,
) -> None:
    scope.captured_later = frozenset(name for step in steps for name in step.captures())
    evaluation = Evaluation(scope, deadline, early=True)
    stretch = 0  # Counts the steps so far that could change what a source holds.
    only_downloads_so_far = True

    for step, state in zip(steps, states):
        if not is_due(state):
            continue

        if step.kind == "fetch" and step.each is None:
            with contextlib.suppress(AgentError):  # A value is not known yet, or is wrong. The step will say so.
                _start_download(step, evaluation, prefetcher, stretch, only_downloads_so_far)

        if not step.action.local:
            stretch += 1
        if step.kind not in ("fetch", "directory"):
            only_downloads_so_far = False


def _start_download(
    step: Step, evaluation: Evaluation, prefetcher: Prefetcher, stretch: int, only_downloads_so_far: bool
) -> None:
    evaluation.item = step.item
    if step.when and not evaluation.condition(step.when):
        return

    options = {key: step.options[key] for key in ("fetch", "sha256") if key in step.options}
    values, _ = evaluation.values(step.action, options)
    source = values["fetch"]
    sha256 = values.get("sha256", "")

    # S3 can confirm that an object is unchanged. The web cannot, unless the digest is given.
    can_be_confirmed = source.startswith("s3://") or bool(sha256)
    if can_be_confirmed or only_downloads_so_far:
        prefetcher.expect(step.name, source, sha256, stretch)
