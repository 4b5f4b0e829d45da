"""Masks secrets in text that leaves the agent."""

from __future__ import annotations

import re

from agent.redaction.registry import Secrets
from agent.redaction.stream import MaskedStream

__all__ = ["SECRETS", "MaskedStream", "Secrets", "public_url"]

# One for the process: a secret that any part has seen is masked by every part.
SECRETS = Secrets()


def public_url(url: str) -> str:
    """A source as it may be shown: without a password or a query. In an S3 key, ? is an ordinary letter."""
    if not url.startswith(("https://", "http://")):
        return url
    return re.sub(r"(?<=://)[^/]*@", "", re.split("[?#]", url)[0], count=1)
