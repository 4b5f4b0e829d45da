"""What `rehearse` tells the agent that it starts, through a file in the temporary root."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from agent.host.durable import write_file
from agent.host.layout import Layout

_FILE_NAME = "rehearsal.json"
SHOWN = "shown, not run"
STAND_IN = "STAND-IN"


class Rehearsal(NamedTuple):
    executes: bool = False  # Otherwise steps are only shown.
    wait_handle: str = ""  # This simulated handle takes the place of any that the config declares.
    tags: Sequence[str] = ()  # No other tag will ever come, so none is waited for.
    stands_in: bool = False  # A stand-in takes the place of a lookup or an object that no flag supplied.
    buckets: Sequence[str] = ()  # These were supplied, so what they lack is really missing.
    failing_health: bool = False
    facts: Mapping[str, str] = {}  # These were given with --var, such as host.os.
    replies: Mapping[str, Any] = {}  # These are for `aws` and `attach` steps.
    policy: Mapping[str, Any] = {}

    @staticmethod
    def is_in(layout: Layout) -> bool:
        return (layout.root / _FILE_NAME).exists()

    @classmethod
    def of(cls, layout: Layout) -> Rehearsal:
        return cls(**json.loads((layout.root / _FILE_NAME).read_bytes()))

    @classmethod
    def current(cls) -> Rehearsal:
        """Return the settings of the rehearsal that this process is part of."""
        return cls.of(Layout())

    def save(self, layout: Layout) -> None:
        write_file(layout.root / _FILE_NAME, json.dumps(self._asdict()).encode(), 0o600, sync=False)
