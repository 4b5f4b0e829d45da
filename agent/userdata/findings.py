"""What a look at the userdata, or at what became of it, can find."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from agent.errors import AgentError

CODE = "cloud_init_failed"
MOST_IN_A_REASON = 3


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


ABSENT = Finding(
    "cloud-init is not running in this boot",
    "install and enable it; or leave out --after-cloud-init, and give `run` the script",
)


def failures_among(findings: Sequence[Finding]) -> list[Finding]:
    return list(dict.fromkeys(finding for finding in findings if finding.is_failure))


def error_of(failures: Sequence[Finding], code: str = CODE) -> AgentError:
    messages = list(dict.fromkeys(finding.message for finding in failures))
    shown = messages[:MOST_IN_A_REASON]
    if len(messages) > len(shown):
        shown.append(f"and {len(messages) - len(shown)} more")
    first = failures[0]
    usual_hint = "" if first.script else "see /var/log/cloud-init.log"
    return AgentError(code, "; ".join(shown), first.hint or usual_hint)
