"""EC2's API: the way to an instance's tags when IMDS does not show them."""

from __future__ import annotations

from .account import Account
from .policy import authorize, matches_any
from .replies import invalid, result
from .request import Request
from .server import Reply

_FILTERS = {"resource-id": "resourceId", "resource-type": "resourceType", "key": "key", "value": "value"}


def describe_tags(aws: Account, request: Request) -> Reply:
    authorize(aws, request)
    tags = []
    if request.call.fault != "absent":
        for key, value in sorted(aws.instance.tags.items()):
            tags.append({"resourceId": aws.instance.id, "resourceType": "instance", "key": key, "value": value})

    for field, patterns in _filters(request):
        tags = [tag for tag in tags if matches_any(patterns, tag[field])]
    return result(request, {"tagSet": {"item": tuple(tags)}})


def _filters(request: Request) -> list[tuple[str, list[str]]]:
    """Return the field that each of the request's filters tests, with the patterns that it accepts."""
    filters = []
    number = 1
    while name := request.params.get(f"Filter.{number}.Name"):
        if name not in _FILTERS:
            raise invalid(request, f"The filter '{name}' is invalid")
        filters.append((_FILTERS[name], request.members(f"Filter.{number}.Value")))
        number += 1
    return filters
