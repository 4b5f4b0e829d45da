"""Claims one free volume, address or interface. EC2 settles a race, as it gives each to only one instance."""

from __future__ import annotations

import itertools
import random
import re
from collections.abc import Mapping, Sequence
from typing import Any, Callable, NamedTuple

from agent.aws import operations
from agent.aws.any_call import Caller
from agent.aws.connection import Aws
from agent.deadline import Deadline
from agent.errors import AgentError, Missing
from agent.promise import bounds

LATE_SECONDS = 20  # for tags that were set just now
# Another instance has won, or it has gone; or ours is not yet known to be running.
_LOST = {
    *("VolumeInUse", "IncorrectState", "Resource.AlreadyAssociated", "InvalidNetworkInterface.InUse"),
    *("InvalidVolume.NotFound", "InvalidAllocationID.NotFound", "InvalidNetworkInterfaceID.NotFound"),
    *("IncorrectInstanceState", "InvalidInstanceID", "InvalidInstanceID.NotFound"),
}


class Kind(NamedTuple):
    describe: str
    listed_under: str
    id_filter: str
    claim: str
    resource: str  # in an ARN
    id_prefix: str


KINDS = {
    "volume": Kind("DescribeVolumes", "Volumes", "volume-id", "AttachVolume", "volume", "vol-"),
    "address": Kind("DescribeAddresses", "Addresses", "allocation-id", "AssociateAddress", "elastic-ip", "eipalloc-"),
    "interface": Kind(
        *("DescribeNetworkInterfaces", "NetworkInterfaces", "network-interface-id"),
        *("AttachNetworkInterface", "network-interface", "eni-"),
    ),
}


class Thing(NamedTuple):
    id: str
    tags: dict[str, str]
    address: str = ""
    device: str = ""  # where its holder has it
    holder: str = ""  # an instance, or else what keeps it from being free
    is_ready: bool = True  # and not still on its way in
    is_leaving: bool = False


class Wanted(NamedTuple):
    kind: str
    tags: Mapping[str, str]
    ids: Sequence[str]
    device: str


class Claim:
    def __init__(self, aws: Aws, wanted: Wanted, deadline: Deadline) -> None:
        self._aws, self._wanted, self._deadline, self._kind = aws, wanted, deadline, KINDS[wanted.kind]
        facts = aws.instance.identity(deadline.at_most(bounds.IMDS)).facts()
        self._me, self._zone, self._region = facts["id"], facts["zone"], facts["region"]
        self._asked_for = ""  # it may be ours already, however free the listing still shows it

    def make(self, show: Callable[[str], None]) -> tuple[Thing, bool]:
        """The one that is now ours, and whether it had to be claimed."""
        late, why, has_asked = self._deadline.at_most(LATE_SECONDS), "", False
        for tries in itertools.count(1):
            try:
                things = self._look()
                if (ours := next(filter(self._is_ours, things), None)) and ours.is_ready:
                    return ours, has_asked
                why = f"{ours.id} is still being attached" if ours else self._try(things)
                has_asked |= bool(self._asked_for)
            except AgentError:
                if not (why and self._deadline.stopped()):
                    raise
            else:
                if not things and late.stopped():
                    raise Missing("not_found", why, "check the tags or the ids, and the zone")
            show(why)
            self._deadline.sleep(bounds.backoff(tries, 0.3, 5, random.random()))
            if self._deadline.stopped():
                break
        raise AgentError("timeout", why, "add one, or raise the timeout for a predecessor that is slow to let go")

    def _try(self, things: Sequence[Thing]) -> str:
        """Asks for one, if any is free. Returns what there is to wait for."""
        if any(thing.id == self._asked_for and thing.holder for thing in things):
            self._asked_for = ""
        free = [thing.id for thing in things if not thing.holder]
        if not (self._asked_for or free):
            return self._why_none(things)
        # At random, so that a fleet that starts together does not queue for the first.
        chosen, may_be_ours = self._asked_for or random.choice(free), bool(self._asked_for)
        self._asked_for = chosen
        try:
            self._caller(self._kind.claim, may_repeat=False).once(**self._request(chosen))
        except AgentError as error:
            if error.code != "reply_lost" and not (may_be_ours and error.answer == "InvalidParameterValue"):
                if error.answer not in _LOST:
                    raise
                self._asked_for = chosen if may_be_ours else ""
            return f"{chosen} could not be had: {error.answer or 'the reply was lost'}"
        return f"{chosen} is still being attached"

    def _is_ours(self, thing: Thing) -> bool:
        wanted, has = (re.sub("^(/dev/)?(sd|xvd)", "", name) for name in (self._wanted.device, thing.device))
        return thing.holder == self._me and not thing.is_leaving and wanted in ("", has)

    def _why_none(self, things: Sequence[Thing]) -> str:
        wanted = self._wanted
        which = " ".join([*(f"{key}={value}" for key, value in wanted.tags.items()), *wanted.ids])
        where = "" if wanted.kind == "address" else f" in {self._zone}"
        if not things:
            return f"there is no {wanted.kind} with {which}{where}"
        held = ", ".join(f"{thing.id} ({thing.holder})" for thing in things[:3])
        if len(things) > 3:
            held += ", ..."
        return f"no {wanted.kind} with {which}{where} is free, of {len(things)}: {held}"

    def _look(self) -> list[Thing]:
        wanted, kind = self._wanted, self._kind
        # To a filter, * and ? are wildcards.
        filters = {f"tag:{k}": [v.translate({ord(c): f"\\{c}" for c in "\\*?"})] for k, v in wanted.tags.items()}
        if wanted.ids:
            filters[kind.id_filter] = list(wanted.ids)
        if wanted.kind != "address":
            filters["availability-zone"] = [self._zone]
        request = {"Filters": [{"Name": name, "Values": values} for name, values in filters.items()]}
        listed = self._caller(kind.describe, may_repeat=True).all_pages(request).get(kind.listed_under, [])
        return [_PARSERS[wanted.kind](one) for one in listed]

    def _request(self, thing_id: str) -> dict[str, Any]:
        wanted, request = self._wanted, {"InstanceId": self._me}
        if wanted.kind == "volume":
            return {**request, "VolumeId": thing_id, "Device": wanted.device}
        if wanted.kind == "address":  # by default, EC2 would take it from its holder
            return {**request, "AllocationId": thing_id, "AllowReassociation": False}
        return {**request, "NetworkInterfaceId": thing_id, "DeviceIndex": int(wanted.device)}

    def _caller(self, name: str, *, may_repeat: bool) -> Caller:
        return Caller(self._aws, operations.find(f"ec2.{name}"), self._deadline, self._region, may_repeat=may_repeat)


def _tags(pairs: Sequence[Mapping[str, str]]) -> dict[str, str]:
    return {pair["Key"]: pair.get("Value", "") for pair in pairs}


def _attached(thing: Thing, instance_id: str, device: str, state: str) -> Thing:
    is_leaving = state in ("detaching", "detached")
    return thing._replace(holder=instance_id, device=device, is_ready=state == "attached", is_leaving=is_leaving)


def _volume(found: Mapping[str, Any]) -> Thing:
    thing = Thing(found["VolumeId"], _tags(found.get("Tags", ())))
    if found.get("MultiAttachEnabled"):  # two could win a race for it
        return thing._replace(holder="Multi-Attach")
    for one in found.get("Attachments", ()):
        if one["State"] != "detached":
            return _attached(thing, one.get("InstanceId") or "a service", one.get("Device", ""), one["State"])
    return thing._replace(holder="" if found["State"] == "available" else found["State"])


def _address(found: Mapping[str, Any]) -> Thing:
    holder = found.get("InstanceId") or found.get("NetworkInterfaceId") or found.get("AssociationId", "")
    return Thing(found["AllocationId"], _tags(found.get("Tags", ())), found.get("PublicIp", ""), holder=holder)


def _interface(found: Mapping[str, Any]) -> Thing:
    thing = Thing(found["NetworkInterfaceId"], _tags(found.get("TagSet", ())), found.get("PrivateIpAddress", ""))
    if (one := found.get("Attachment")) and one.get("Status") != "detached":
        return _attached(
            thing, one.get("InstanceId") or "a service", str(one.get("DeviceIndex")), one.get("Status", "")
        )
    return thing._replace(holder="" if found["Status"] == "available" else found["Status"])


_PARSERS = {"volume": _volume, "address": _address, "interface": _interface}
