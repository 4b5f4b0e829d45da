"""What `rehearse` tells the agent that it starts, through a file in the temporary root."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from agent.host.durable import write_file
from agent.host.layout import Layout

_NAME = "rehearsal.json"
SHOWN = "shown, not run"
STAND_IN = "STAND-IN"


class Rehearsal(NamedTuple):
    executes: bool = False  # else steps are only shown
    wait_handle: str = ""  # the simulated one, which takes the place of any that is declared
    tags: Sequence[str] = ()  # no other will ever come, so none is waited for
    stands_in: bool = False  # for a lookup or an object that no flag supplied
    buckets: Sequence[str] = ()  # these were supplied, so what they lack is really missing
    failing_health: bool = False
    facts: Mapping[str, str] = {}  # such as host.os
    replies: Mapping[str, Any] = {}  # for `aws` and `attach` steps
    policy: Mapping[str, Any] = {}

    @staticmethod
    def is_in(layout: Layout) -> bool:
        return (layout.root / _NAME).exists()

    @classmethod
    def of(cls, layout: Layout) -> Rehearsal:
        return cls(**json.loads((layout.root / _NAME).read_bytes()))

    def save(self, layout: Layout) -> None:
        write_file(layout.root / _NAME, json.dumps(self._asdict()).encode(), 0o600, sync=False)
