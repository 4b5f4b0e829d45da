"""How `rehearse` starts the agent's processes: the same commands, on its own machine."""

from __future__ import annotations

from agent.cli.run import dispatch
from agent.tools.rehearsal.parts import rehearsed_parts


def rehearsed(arguments: list[str]) -> int:
    return dispatch(arguments, rehearsed_parts())
