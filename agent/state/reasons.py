"""An error, as the reason that is stored and shown."""

from __future__ import annotations

from agent.errors import AgentError
from agent.promise.record import Reason
from agent.redaction import SECRETS
from agent.terminal import printable, shorten


def reason_of(error: AgentError, step: str | None = None, where: str = "") -> Reason:
    # Masked before it is cut, or half of a secret could remain.
    message = shorten(printable(SECRETS.mask(error.message)), 500 if step else 4000)
    return Reason(error.code, message, printable(SECRETS.mask(error.hint)), step, where)
