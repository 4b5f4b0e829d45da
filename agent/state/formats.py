"""Format 1: records, steps and requests as JSON. Keys that a later release has added are ignored, and kept."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from agent.promise.changes import EarlierChanges
from agent.promise.life import Watch
from agent.promise.record import FAILED, RUNNING, SUCCEEDED, Owner, Reason, Record, Signal, StepState
from agent.state.request import Earlier, Init, Listening, Part, Request

FORMAT = 1
# Reading a file that is not in this format raises one of these.
DAMAGE = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


def encoded(data: object, indent: int | None = None) -> bytes:
    return json.dumps(data, indent=indent).encode() + b"\n"


def to_json(value: Any, stored: Any = None) -> Any:
    """Turn named tuples into dicts. `stored` is the JSON that the result replaces, whose unknown keys are kept."""
    if hasattr(value, "_asdict"):
        return _fields_to_json(value._asdict(), stored)
    if isinstance(value, (tuple, list)):
        return _items_to_json(value, stored)
    return value


def _fields_to_json(fields: dict[str, Any], stored: Any) -> dict[str, Any]:
    data = dict(stored) if isinstance(stored, dict) else {}
    for key, value in fields.items():
        data[key] = to_json(value, data.get(key))
    return data


def _items_to_json(items: Sequence[Any], stored: Any) -> list[Any]:
    is_same_list = isinstance(stored, list) and len(stored) == len(items)
    if is_same_list:
        return [to_json(item, stored_item) for item, stored_item in zip(items, stored)]
    return [to_json(item) for item in items]


def record_from_json(data: dict[str, Any]) -> Record:
    if data["format"] != FORMAT or data["state"] not in (RUNNING, SUCCEEDED, FAILED):
        raise ValueError("unknown format")

    record: Record = _build(Record, data)
    return record._replace(
        owner=_build(Owner, data["owner"]),
        reason=_build(Reason, data["reason"]),
        signals=tuple(_build(Signal, signal) for signal in data["signals"]),
        warnings=tuple(record.warnings),
    )


def step_from_json(data: dict[str, Any]) -> StepState:
    step: StepState = _build(StepState, data)
    return step._replace(
        reason=_build(Reason, data["reason"]),
        items_done=tuple(step.items_done),
        item_reason=_build(Reason, data.get("item_reason")),
    )


def request_from_json(data: dict[str, Any]) -> Request:
    # Earlier releases stored what earlier runs had left under the key "part".
    earlier = data.get("earlier") or data.get("part") or {}

    request: Request = _build(Request, data)
    return request._replace(
        flags=_listening_from_json(data["flags"]),
        declared=_listening_from_json(data["declared"]),
        watch=_build(Watch, data["watch"]),
        refusal=_build(Reason, data["refusal"]),
        init=_build(Init, data.get("init")),
        part=_build(Part, data.get("part")),
        earlier=_earlier_from_json(earlier),
    )


def _listening_from_json(data: dict[str, Any]) -> Listening:
    fields = {}
    for key, value in data.items():
        fields[key] = tuple(value) if isinstance(value, list) else value

    listening: Listening = _build(Listening, fields)
    return listening


def _earlier_from_json(data: dict[str, Any]) -> Earlier:
    earlier: Earlier = _build(Earlier, data)
    return earlier._replace(changes=_build(EarlierChanges, data.get("changes")))


def _build(named_tuple: Any, data: dict[str, Any] | None) -> Any:
    """Make a named tuple from the keys that it has fields for. JSON's null stays None."""
    if data is None:
        return None
    known = {key: value for key, value in data.items() if key in named_tuple._fields}
    return named_tuple(**known)
