"""Turns an error into the reason that is stored and shown."""

from __future__ import annotations

from agent.errors import AgentError
from agent.promise.record import Reason
from agent.redaction import SECRETS
from agent.terminal import printable, shorten

_LONGEST_STEP_MESSAGE = 500
_LONGEST_RUN_MESSAGE = 4000


def reason_of(error: AgentError, step: str | None = None, where: str = "") -> Reason:
    # The message is masked before it is cut, or half of a secret could remain.
    message = printable(SECRETS.mask(error.message))
    hint = printable(SECRETS.mask(error.hint))
    longest = _LONGEST_STEP_MESSAGE if step else _LONGEST_RUN_MESSAGE
    return Reason(error.code, shorten(message, longest), hint, step, where)
