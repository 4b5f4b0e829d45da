"""The format of a run's journal: one line that lists the steps, then one line for each change to a step."""

from __future__ import annotations

import json
from collections.abc import Sequence

from agent.promise.record import StepState
from agent.state.formats import FORMAT, encoded, step_from_json, to_json


def encode_journal(steps: Sequence[StepState]) -> bytes:
    header = {"format": FORMAT, "steps": [(step.name, step.kind) for step in steps]}
    lines = [encoded(header)]
    for index, step in enumerate(steps):
        is_untouched = step == StepState(step.name, step.kind)
        if not is_untouched:
            lines.append(encode_change(index, step))
    return b"".join(lines)


def encode_change(index: int, step: StepState) -> bytes:
    return encoded([index, to_json(step)])


def parse_journal(content: bytes) -> list[StepState]:
    """Return the latest state of each step. Damage raises one of `formats.DAMAGE`."""
    # A power cut may tear the last line, so whatever follows the last newline is dropped.
    first_line, *change_lines = content.split(b"\n")[:-1]

    header = json.loads(first_line)
    if header["format"] != FORMAT:
        raise ValueError("unknown format")
    steps = [StepState(name, kind) for name, kind, *_ in header["steps"]]

    # A line names only the items that were newly finished, so those of all the lines are gathered.
    items_done: dict[int, list[str]] = {}
    for line in change_lines:
        index, change = json.loads(line)
        steps[index] = step_from_json(change)
        items_done.setdefault(index, []).extend(steps[index].items_done)

    for index, keys in items_done.items():
        # A line may repeat the items of an earlier line.
        unique_keys = tuple(dict.fromkeys(keys))
        steps[index] = steps[index]._replace(items_done=unique_keys)
    return steps
