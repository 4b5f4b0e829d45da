"""The `reboot` step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from agent.steps.action import Action, Context, Reboot
from agent.steps.options import BOOLEAN, Invalid, ValueType, option


def _parse_true(value: Any) -> bool:
    if not BOOLEAN.convert(value):
        raise Invalid("must be true: use `when` to reboot only sometimes")
    return True


@dataclass(frozen=True)
class RebootHost(Action):
    """Reboots, and goes on with the next step. It must take less than the hook's timeout. A run may take 5 boots."""

    alone = True

    reboot: bool = option(ValueType("`true`", _parse_true, {"const": True}), "Always `true`.")

    def apply(self, context: Context) -> bool:
        raise Reboot
