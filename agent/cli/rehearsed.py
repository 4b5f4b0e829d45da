"""`_rehearsed`: runs one of the agent's commands on the machine that `rehearse` simulates."""

from __future__ import annotations

from agent.cli.run import dispatch
from agent.tools.rehearsal.parts import rehearsed_parts


def rehearsed(arguments: list[str]) -> int:
    return dispatch(arguments, rehearsed_parts())
