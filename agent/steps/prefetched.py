"""What a step sees of the downloads that the engine began for it."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Protocol

from agent.aws.download import Downloaded, Progress
from agent.deadline import Deadline

DOWNLOADS_AT_ONCE = 16


class Early(NamedTuple):
    path: Path
    downloaded: Downloaded


class Prefetched(Protocol):
    def take(
        self, step: str, url: str, deadline: Deadline, progress: Progress | None = None, version: str | None = None
    ) -> Early | None:
        """The source as it is now, if that was fetched. `version` comes from a fresh listing."""
