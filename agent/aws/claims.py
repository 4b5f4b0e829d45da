"""Claims one free volume, address or interface. EC2 settles a race, as it gives each to only one instance."""

from __future__ import annotations

import random
import re
from collections.abc import Mapping, Sequence
from typing import Any, Callable, NamedTuple

from agent.aws import operations
from agent.aws.any_call import Caller
from agent.aws.connection import Aws
from agent.backoff import attempts
from agent.deadline import Deadline
from agent.errors import AgentError, Missing
from agent.promise import bounds

LATE_TAG_SECONDS = 20  # A listing may take this long to show tags that were set just now.
MOST_NAMED = 3  # A message names this many of the resources that are taken.
# After one of these errors, a later attempt may work.
_PASSING_ERRORS = {
    # Another instance has won the race.
    "VolumeInUse",
    "IncorrectState",
    "Resource.AlreadyAssociated",
    "InvalidNetworkInterface.InUse",
    # The resource has gone since it was listed.
    "InvalidVolume.NotFound",
    "InvalidAllocationID.NotFound",
    "InvalidNetworkInterfaceID.NotFound",
    # EC2 does not yet know that this instance is running.
    "IncorrectInstanceState",
    "InvalidInstanceID",
    "InvalidInstanceID.NotFound",
}


class Kind(NamedTuple):
    """EC2's names for one kind of resource."""

    describe: str  # The operation that lists them.
    listed_under: str  # The field of its reply that holds the list.
    id_filter: str
    claim: str  # The operation that attaches one.
    resource: str  # The type, as an ARN has it.
    id_prefix: str


KINDS = {
    "volume": Kind(
        describe="DescribeVolumes",
        listed_under="Volumes",
        id_filter="volume-id",
        claim="AttachVolume",
        resource="volume",
        id_prefix="vol-",
    ),
    "address": Kind(
        describe="DescribeAddresses",
        listed_under="Addresses",
        id_filter="allocation-id",
        claim="AssociateAddress",
        resource="elastic-ip",
        id_prefix="eipalloc-",
    ),
    "interface": Kind(
        describe="DescribeNetworkInterfaces",
        listed_under="NetworkInterfaces",
        id_filter="network-interface-id",
        claim="AttachNetworkInterface",
        resource="network-interface",
        id_prefix="eni-",
    ),
}


class Resource(NamedTuple):
    """A volume, an address or an interface, as a listing shows it."""

    id: str
    tags: dict[str, str]
    address: str = ""
    device: str = ""  # The name or index at which its holder has it.
    holder: str = ""  # An instance, or whatever else keeps it from being free.
    is_ready: bool = True  # False while it is still being attached.
    is_leaving: bool = False


class Wanted(NamedTuple):
    kind: str
    tags: Mapping[str, str]
    ids: Sequence[str]
    device: str


class Claim:
    def __init__(self, aws: Aws, wanted: Wanted, deadline: Deadline) -> None:
        self._aws = aws
        self._wanted = wanted
        self._deadline = deadline
        self._kind = KINDS[wanted.kind]

        facts = aws.instance.identity(deadline.at_most(bounds.IMDS)).facts()
        self._instance_id = facts["id"]
        self._zone = facts["zone"]
        self._region = facts["region"]

        # The resource that was last asked for may be ours already, however free the listing still shows it.
        self._pending_id = ""

    def make(self, show_progress: Callable[[str], None]) -> tuple[Resource, bool]:
        """Return the resource that is now ours, and whether it had to be claimed."""
        tag_deadline = self._deadline.at_most(LATE_TAG_SECONDS)
        waiting_for = ""
        has_asked = False
        for _ in attempts(self._deadline, first=0.3, longest=5, jitter=random.random):
            try:
                resources = self._list()
                ours = self._find_ours(resources)
                if ours is None:
                    waiting_for = self._ask_for_one(resources)
                elif ours.is_ready:
                    return ours, has_asked
                else:
                    waiting_for = f"{ours.id} is still being attached"
            except AgentError:
                # A call that the deadline cut short says less than the attempt before it.
                if waiting_for and self._deadline.stopped():
                    show_progress(waiting_for)
                    break
                raise

            if self._pending_id:
                has_asked = True
            if not resources and tag_deadline.stopped():
                raise Missing("not_found", waiting_for, "check the tags or the ids, and the zone")
            show_progress(waiting_for)

        hint = "add one, or raise the timeout for a predecessor that is slow to let go"
        raise AgentError("timeout", waiting_for, hint)

    def _find_ours(self, resources: Sequence[Resource]) -> Resource | None:
        wanted_device = _device_suffix(self._wanted.device)
        for resource in resources:
            if resource.holder != self._instance_id or resource.is_leaving:
                continue
            if not wanted_device or wanted_device == _device_suffix(resource.device):
                return resource
        return None

    def _ask_for_one(self, resources: Sequence[Resource]) -> str:
        """Ask for a resource, if any is free. Return what there is to wait for."""
        is_pending_taken = any(resource.id == self._pending_id and resource.holder for resource in resources)
        if is_pending_taken:
            self._pending_id = ""
        if self._pending_id:
            return self._ask_for(self._pending_id, is_repeat=True)

        free_ids = [resource.id for resource in resources if not resource.holder]
        if not free_ids:
            return self._why_none_is_free(resources)
        # The choice is random, so that a fleet that starts together does not queue for the first.
        return self._ask_for(random.choice(free_ids), is_repeat=False)

    def _ask_for(self, resource_id: str, *, is_repeat: bool) -> str:
        self._pending_id = resource_id
        try:
            caller = self._caller(self._kind.claim, may_repeat=False)
            caller.call(**self._claim_request(resource_id))
        except AgentError as error:
            # EC2 may refuse a repeat because the first request has worked.
            is_refused_repeat = is_repeat and error.answer == "InvalidParameterValue"
            may_have_worked = error.code == "reply_lost" or is_refused_repeat
            if not may_have_worked and error.answer not in _PASSING_ERRORS:
                raise
            if not may_have_worked and not is_repeat:
                self._pending_id = ""
            return f"{resource_id} could not be had: {error.answer or 'the reply was lost'}"
        return f"{resource_id} is still being attached"

    def _why_none_is_free(self, resources: Sequence[Resource]) -> str:
        wanted = self._wanted
        criteria = [f"{key}={value}" for key, value in wanted.tags.items()]
        criteria.extend(wanted.ids)
        description = f"{wanted.kind} with {' '.join(criteria)}"
        if wanted.kind != "address":
            description += f" in {self._zone}"
        if not resources:
            return f"there is no {description}"

        holders = [f"{resource.id} ({resource.holder})" for resource in resources[:MOST_NAMED]]
        if len(resources) > MOST_NAMED:
            holders.append("...")
        return f"no {description} is free, of {len(resources)}: {', '.join(holders)}"

    def _list(self) -> list[Resource]:
        caller = self._caller(self._kind.describe, may_repeat=True)
        reply = caller.all_pages({"Filters": self._filters()})
        parse = _PARSERS[self._wanted.kind]
        return [parse(entry) for entry in reply.get(self._kind.listed_under, [])]

    def _filters(self) -> list[dict[str, Any]]:
        wanted = self._wanted
        filters = []
        for key, value in wanted.tags.items():
            filters.append({"Name": f"tag:{key}", "Values": [_escape_wildcards(value)]})
        if wanted.ids:
            filters.append({"Name": self._kind.id_filter, "Values": list(wanted.ids)})
        if wanted.kind != "address":
            filters.append({"Name": "availability-zone", "Values": [self._zone]})
        return filters

    def _claim_request(self, resource_id: str) -> dict[str, Any]:
        wanted = self._wanted
        if wanted.kind == "volume":
            return {"InstanceId": self._instance_id, "VolumeId": resource_id, "Device": wanted.device}
        if wanted.kind == "address":
            # By default, EC2 would take the address from its holder.
            return {"InstanceId": self._instance_id, "AllocationId": resource_id, "AllowReassociation": False}
        return {"InstanceId": self._instance_id, "NetworkInterfaceId": resource_id, "DeviceIndex": int(wanted.device)}

    def _caller(self, name: str, *, may_repeat: bool) -> Caller:
        operation = operations.find(f"ec2.{name}")
        return Caller(self._aws, operation, self._deadline, self._region, may_repeat=may_repeat)


def _device_suffix(device: str) -> str:
    """Return what tells devices apart: /dev/sdh and /dev/xvdh are the same one."""
    return re.sub("^(/dev/)?(sd|xvd)", "", device)


def _escape_wildcards(value: str) -> str:
    """An EC2 filter takes * and ? for wildcards, unless a backslash comes first."""
    return re.sub(r"([\\*?])", r"\\\1", value)


def _parse_tags(pairs: Sequence[Mapping[str, str]]) -> dict[str, str]:
    return {pair["Key"]: pair.get("Value", "") for pair in pairs}


def _attached(resource: Resource, instance_id: str | None, device: str, state: str) -> Resource:
    return resource._replace(
        holder=instance_id or "a service",
        device=device,
        is_ready=state == "attached",
        is_leaving=state in ("detaching", "detached"),
    )


def _unattached(resource: Resource, state: str) -> Resource:
    if state == "available":
        return resource
    return resource._replace(holder=state)


def _parse_volume(entry: Mapping[str, Any]) -> Resource:
    volume = Resource(entry["VolumeId"], _parse_tags(entry.get("Tags", ())))
    if entry.get("MultiAttachEnabled"):
        # Two instances could both win a race for it.
        return volume._replace(holder="Multi-Attach")

    for attachment in entry.get("Attachments", ()):
        if attachment["State"] != "detached":
            return _attached(volume, attachment.get("InstanceId"), attachment.get("Device", ""), attachment["State"])
    return _unattached(volume, entry["State"])


def _parse_address(entry: Mapping[str, Any]) -> Resource:
    tags = _parse_tags(entry.get("Tags", ()))
    holder = entry.get("InstanceId") or entry.get("NetworkInterfaceId") or entry.get("AssociationId", "")
    return Resource(entry["AllocationId"], tags, entry.get("PublicIp", ""), holder=holder)


def _parse_interface(entry: Mapping[str, Any]) -> Resource:
    tags = _parse_tags(entry.get("TagSet", ()))
    interface = Resource(entry["NetworkInterfaceId"], tags, entry.get("PrivateIpAddress", ""))

    attachment = entry.get("Attachment")
    if attachment and attachment.get("Status") != "detached":
        device = str(attachment.get("DeviceIndex"))
        return _attached(interface, attachment.get("InstanceId"), device, attachment.get("Status", ""))
    return _unattached(interface, entry["Status"])


_PARSERS = {"volume": _parse_volume, "address": _parse_address, "interface": _parse_interface}
