"""The `attach` step, which claims a volume, an address or a network interface."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from agent.aws.claims import KINDS, Claim, Wanted
from agent.provision import devices
from agent.steps.action import Action, Context, failure
from agent.steps.options import IDENTIFIER, LINE, TEXT, Expression, list_of, mapping_of, one_of, option

_VOLUME_DEVICE = r"/dev/(sd|xvd)[a-z]{1,2}"
_INTERFACE_INDEX = r"[1-9][0-9]?"
_DEFAULT_INTERFACE_INDEX = "1"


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
        kind = given["attach"]
        ids = given.get("id", ())
        if not given.get("tags") and not ids:
            yield "attach", "needs tags or an id, or it would take any that is free"
        yield from _id_conflicts(kind, ids)
        yield from _device_conflicts(kind, given.get("device", ""))

    def apply(self, context: Context) -> bool:
        if self.id == ():
            raise failure("id: the list is empty, so there is nothing to claim")
        device = self.device
        if self.attach == "interface" and not device:
            device = _DEFAULT_INTERFACE_INDEX

        wanted = Wanted(kind=self.attach, tags=self.tags or {}, ids=self.id or (), device=device)
        resource, has_claimed = Claim(context.aws, wanted, context.deadline).make(context.show_progress)
        if self.attach == "volume":
            device = devices.wait_for(context.tools, device)

        context.output(f"{resource.id}\n".encode())
        reply = {"id": resource.id, "tags": resource.tags, "address": resource.address, "device": device}
        self.take_reply(reply, context)
        return has_claimed

    def take_reply(self, reply: Any, context: Context) -> bool:
        """Capture what was claimed. A rehearsal calls this with a reply of its own."""
        if self.capture:
            context.captured[self.capture] = reply
        return True


def _id_conflicts(kind: str, ids: Any) -> Iterator[tuple[str, str]]:
    if isinstance(ids, Expression):
        return
    prefix = KINDS[kind].id_prefix
    for resource_id in ids:
        if not isinstance(resource_id, Expression) and not resource_id.startswith(prefix):
            yield "id", f'"{resource_id}" must start with {prefix}'


def _device_conflicts(kind: str, device: str) -> Iterator[tuple[str, str]]:
    if kind == "address" and device:
        yield "device", "does not go with an address"
    if isinstance(device, Expression):
        return

    if kind == "volume" and not re.fullmatch(_VOLUME_DEVICE, device):
        key = "device" if device else "attach"
        yield key, "needs a device such as /dev/xvdh"
    if kind == "interface" and device and not re.fullmatch(_INTERFACE_INDEX, device):
        yield "device", f"needs a device such as {_DEFAULT_INTERFACE_INDEX}"
