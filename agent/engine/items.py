"""The items of every `each` whose list is computed. Once queued here, an item runs just as a written one does."""

from __future__ import annotations

import json
import zlib
from collections import Counter, deque
from typing import Any

from agent.config.plan import Item, Step
from agent.engine.progress import ItemProgress, Progress
from agent.state.run import Run


class Lists:
    """The items that are yet to run, by the index of their step."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._waiting: dict[int, deque[Item]] = {}

    def has_more(self, index: int) -> bool:
        return bool(self._waiting.get(index))

    def next_turn(self, index: int, step: Step) -> tuple[Step, Progress]:
        """What is to be done next for that step: its next item, if its list is known, or else the step itself."""
        if not self.has_more(index):
            return step, Progress(self._run, index, step)
        item = self._waiting[index].popleft()
        progress = ItemProgress(self._run, index, step, item, is_last=not self.has_more(index))
        return step._replace(each=None, item=item), progress

    def stored(self, index: int) -> list[Any] | None:
        """The list as an earlier boot worked it out. What it was made from may have changed since."""
        if self._run.record.boots == 1:
            return None
        values: list[Any] | None = self._run.store.private(_file_name(index))
        return values

    def begin(self, index: int, step: Step, values: list[Any], *, is_secret: bool) -> None:
        """Queue the items that have not finished yet."""
        is_private = is_secret or step.sensitive
        if values and not is_private:
            self._run.save_private(_file_name(index), values)

        done = set(self._run.steps[index].items_done)
        waiting = deque[Item]()
        for number, (value, digest) in enumerate(zip(values, _digests(values))):
            # Everyone can read the journal, and could test guesses against a secret's digest.
            key = f"#{number}" if is_private else digest
            if key in done or digest in done:
                continue
            place = len(done) + len(waiting)
            waiting.append(Item(value, place, step.name, is_secret, key))
        self._waiting[index] = waiting


def _file_name(index: int) -> str:
    return f"items-{index + 1}"


def _digests(values: list[Any]) -> list[str]:
    """A key for each value. A count at its end tells apart equal items, and those whose checksums happen to match."""
    counts = Counter[str]()
    digests = []
    for value in values:
        text = json.dumps(value, sort_keys=True)
        checksum = f"{zlib.crc32(text.encode()):x}-{len(text)}"
        counts[checksum] += 1
        digests.append(f"{checksum}-{counts[checksum]}")
    return digests
