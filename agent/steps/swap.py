"""The `swap` step."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from agent.provision import instance_store, swap
from agent.steps.action import Action, Context
from agent.steps.options import LINE, PATH, Invalid, ValueType, option

_SIZE = r"([0-9]{1,9}(?:\.[0-9]{1,20})?) ?([MGT])(?:i?B)?"
_MEBIBYTES_IN = {"M": 1, "G": 1024, "T": 1024 * 1024}


def _parse_size(value: Any) -> int:
    text = LINE.convert(value)
    match = re.fullmatch(_SIZE, text)
    mebibytes = 0
    if match:
        number, unit = match.groups()
        mebibytes = int(float(number) * _MEBIBYTES_IN[unit])
    if not mebibytes:
        raise Invalid(f'"{text}" is not a size: write 512M or 2G')
    return mebibytes * swap.MIB


@dataclass(frozen=True)
class Swap(Action):
    """Turns on swap, now and at each boot. It never writes over a device or a file that holds anything else."""

    takes_turns = "fstab"

    swap: str = option(PATH, "A device, by the name it was attached with, or a file. A device is waited for.")
    size: int | None = option(
        ValueType("size", _parse_size, {"type": "string", "pattern": f"^{_SIZE}$"}),
        "Of a file, such as `512M` or `2G`, in powers of 1024. Needed to make one.",
        None,
    )

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        if "size" in given and given["swap"].startswith("/dev/"):
            yield "size", "goes only with a file: a device is used whole"

    def apply(self, context: Context) -> bool:
        if self.swap.startswith("/dev/"):
            return swap.on_device(context.tools, self.swap)
        return instance_store.swap_in_file(context.tools, self.swap, self.size)
