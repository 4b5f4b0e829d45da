"""EC2's API: the way to an instance's tags when IMDS does not show them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .policy import authorize, wildcard_match
from .replies import invalid, result
from .request import Request
from .server import Reply

if TYPE_CHECKING:
    from .simulator import SimulatedAws

_FILTERS = {"resource-id": "resourceId", "resource-type": "resourceType", "key": "key", "value": "value"}


def describe_tags(aws: SimulatedAws, request: Request) -> Reply:
    authorize(aws, request)
    tags = [
        {"resourceId": aws.instance.id, "resourceType": "instance", "key": key, "value": value}
        for key, value in sorted(aws.instance.tags.items())
        if request.call.fault != "absent"
    ]
    number = 1
    while name := request.params.get(f"Filter.{number}.Name"):
        if name not in _FILTERS:
            raise invalid(request, f"The filter '{name}' is invalid")
        wanted = request.members(f"Filter.{number}.Value")
        tags = [tag for tag in tags if any(wildcard_match(each, tag[_FILTERS[name]]) for each in wanted)]
        number += 1
    return result(request, {"tagSet": {"item": tuple(tags)}})
