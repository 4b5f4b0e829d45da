from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from agent.aws.claims import KINDS, Claim, Wanted
from agent.provision import devices
from agent.steps.action import Action, Context, failure
from agent.steps.options import IDENTIFIER, LINE, TEXT, Expression, list_of, mapping_of, one_of, option

_DEVICES = {"volume": (r"/dev/(sd|xvd)[a-z]{1,2}", "/dev/xvdh"), "interface": (r"[1-9][0-9]?", "1")}


@dataclass(frozen=True)
class Attach(Action):
    """Claims one free EBS volume, Elastic IP or network interface. See [Claiming](aws-steps.md#attach)."""

    takes_turns = "attach"

    attach: str = option(one_of(*KINDS), "What to claim.", literal=True)
    tags: Mapping[str, str] | None = option(mapping_of(TEXT), "It must have all of these.", None)
    id: tuple[str, ...] | None = option(
        list_of(LINE), "It must be one of these. An address's is its allocation id.", None
    )
    device: str = option(
        LINE, "For a volume, its name, such as `/dev/xvdh`. For an interface, its index: 1 by default.", ""
    )
    capture: str | None = option(
        IDENTIFIER, "Put its `id`, `tags`, `address` and `device` in `vars.NAME`.", None, literal=True
    )

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        kind, device, ids = given["attach"], given.get("device", ""), given.get("id", ())
        if not (given.get("tags") or ids):
            yield "attach", "needs tags or an id, or it would take any that is free"
        for one in () if isinstance(ids, Expression) else ids:
            if not (isinstance(one, Expression) or one.startswith(KINDS[kind].id_prefix)):
                yield "id", f'"{one}" must start with {KINDS[kind].id_prefix}'
        if kind == "address" and device:
            yield "device", "does not go with an address"
        elif (device or kind == "volume") and not isinstance(device, Expression):
            pattern, example = _DEVICES[kind]
            if not re.fullmatch(pattern, device):
                yield "device" if device else "attach", f"needs a device such as {example}"

    def apply(self, context: Context) -> bool:
        if self.id == ():
            raise failure("id: the list is empty, so there is nothing to claim")
        device = self.device or ("1" if self.attach == "interface" else "")
        claim = Claim(context.aws, Wanted(self.attach, self.tags or {}, self.id or (), device), context.deadline)
        thing, has_claimed = claim.make(lambda text: setattr(context, "progress", text))
        if self.attach == "volume":
            context.progress, device = f"waiting for {device}", devices.wait_for(context.tools, device)
        context.output(f"{thing.id}\n".encode())
        self.take_reply({"id": thing.id, "tags": thing.tags, "address": thing.address, "device": device}, context)
        return has_claimed

    def take_reply(self, reply: Any, context: Context) -> bool:
        if self.capture:
            context.captured[self.capture] = reply
        return True
