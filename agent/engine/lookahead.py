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
    early = Evaluation(scope, deadline, early=True)
    stretch, only_downloads_so_far = 0, True
    for step, state in zip(steps, states):
        if not is_due(state):
            continue
        if step.kind == "fetch" and step.each is None:
            early.item = step.item
            with contextlib.suppress(AgentError):  # not known yet, or wrong: the step will say so
                if not step.when or early.condition(step.when):
                    known = {key: step.options[key] for key in ("fetch", "sha256") if key in step.options}
                    values = early.values(step.action, known)[0]
                    source, sha256 = values["fetch"], values.get("sha256", "")
                    # S3 can confirm that an object is unchanged. The web cannot, unless the digest is given.
                    if source.startswith("s3://") or sha256 or only_downloads_so_far:
                        prefetcher.expect(step.name, source, sha256, stretch)
        stretch += not step.action.local
        only_downloads_so_far &= step.kind in ("fetch", "directory")
