"""What a step sees of the downloads that the engine began for it."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Protocol

from agent.aws.transfer import Downloaded, Follow, Progress
from agent.deadline import Deadline

DOWNLOADS_AT_ONCE = 16


class Early(NamedTuple):
    """A download that was made before its step was due."""

    path: Path
    downloaded: Downloaded


class Prefetched(Protocol):
    def take(
        self,
        step: str,
        url: str,
        deadline: Deadline,
        progress: Progress | None = None,
        version: str | None = None,
        follow: Follow | None = None,
    ) -> Early | None:
        """Hand over the early download, if there is one and the source has not changed since.

        `version` comes from a fresh listing.
        """
