"""What a look at the userdata, or at what became of it, can find."""

from __future__ import annotations

from typing import NamedTuple


class Finding(NamedTuple):
    message: str
    hint: str = ""
    is_failure: bool = True  # Otherwise it is only odd, and becomes a warning.
    module: str = ""  # The module of cloud-init that it concerns, which `--ignore` can name.
    script: str = ""  # The file name of the script that failed.
    detail: str = ""  # For the step's log, which only root reads.
    is_from_earlier_boot: bool = False
    line: int = 0  # In the decoded userdata, where that is known.

    @property
    def text(self) -> str:
        return f"{self.message}: {self.hint}" if self.hint else self.message
