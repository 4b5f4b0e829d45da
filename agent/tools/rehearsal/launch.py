"""How a rehearsal's launch is started."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from agent.tools.rehearsal.cloud_init import PlayedCloudInit


class Launch(NamedTuple):
    calls: Sequence[Sequence[str]]  # These are the arguments of each `run`, in order.
    stdin: bytes = b""
    cloud_init: PlayedCloudInit | None = None  # Only userdata has this.
    not_played: Sequence[str] = ()
