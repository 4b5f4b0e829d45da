"""Format 1: records, steps and requests as JSON. Keys that a later release has added are ignored, and kept."""

from __future__ import annotations

import json
from typing import Any

from agent.promise.changes import EarlierChanges
from agent.promise.life import Watch
from agent.promise.record import FAILED, RUNNING, SUCCEEDED, Owner, Reason, Record, Signal, StepState
from agent.state.request import Earlier, Init, Listening, Part, Request

FORMAT = 1
DAMAGE = (ValueError, TypeError, LookupError, AttributeError, RecursionError)  # what reading anything else raises


def encoded(data: object, indent: int | None = None) -> bytes:
    return json.dumps(data, indent=indent).encode() + b"\n"


def to_json(value: Any, stored: Any = None) -> Any:
    """`stored` is the JSON that this replaces."""
    if hasattr(value, "_asdict"):
        earlier = stored if isinstance(stored, dict) else {}
        return {**earlier, **{key: to_json(item, earlier.get(key)) for key, item in value._asdict().items()}}
    if isinstance(value, (tuple, list)):
        is_same = isinstance(stored, list) and len(stored) == len(value)
        return [to_json(item, stored[index] if is_same else None) for index, item in enumerate(value)]
    return value


def record_from_json(data: dict[str, Any]) -> Record:
    if data["format"] != FORMAT or data["state"] not in (RUNNING, SUCCEEDED, FAILED):
        raise ValueError("unknown format")
    record: Record = _made(Record, data)
    return record._replace(
        owner=_made(Owner, data["owner"]),
        reason=_made(Reason, data["reason"]),
        signals=tuple(_made(Signal, signal) for signal in data["signals"]),
        warnings=tuple(record.warnings),
    )


def step_from_json(data: dict[str, Any]) -> StepState:
    step: StepState = _made(StepState, data)
    return step._replace(
        reason=_made(Reason, data["reason"]),
        items_done=tuple(step.items_done),
        item_reason=_made(Reason, data.get("item_reason")),
    )


def request_from_json(data: dict[str, Any]) -> Request:
    def listening(fields: dict[str, Any]) -> Any:
        return _made(Listening, {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()})

    request: Request = _made(Request, data)
    return request._replace(
        flags=listening(data["flags"]),
        declared=listening(data["declared"]),
        watch=_made(Watch, data["watch"]),
        refusal=_made(Reason, data["refusal"]),
        init=_made(Init, data.get("init")),
        part=_made(Part, data.get("part")),
        earlier=_earlier_from_json(data.get("earlier") or data.get("part") or {}),
    )


def _earlier_from_json(data: dict[str, Any]) -> Earlier:
    """Earlier releases stored these keys with the part."""
    earlier: Earlier = _made(Earlier, data)
    return earlier._replace(changes=_made(EarlierChanges, data.get("changes")))


def _made(kind: Any, data: dict[str, Any] | None) -> Any:
    return None if data is None else kind(**{key: value for key, value in data.items() if key in kind._fields})
